"""Unsigned integers of any width up to 64 bits, packed end to end, least significant bit first.

A value lies in at most two 64-bit words, so both are always touched, with no branch. The second
is shifted in two steps, because a shift by 64 is undefined.
"""

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.jit import inline, serial


@inline
def read(words: np.ndarray, position: int, width: int) -> np.uint64:
    """The `width` bits at bit `position`. `words` must have a spare word at its end."""
    word = uint64(position) >> uint64(6)
    shift = uint64(position) & uint64(63)
    value = (words[word] >> shift) | (words[word + uint64(1)] << uint64(1) << (uint64(63) - shift))
    return value if width == 64 else value & ((uint64(1) << uint64(width)) - uint64(1))


@inline
def write(words: np.ndarray, position: int, value: np.uint64) -> None:
    """Put a value at bit `position`, where the words are still zeros."""
    word = uint64(position) >> uint64(6)
    shift = uint64(position) & uint64(63)
    words[word] |= value << shift
    words[word + uint64(1)] |= value >> uint64(1) >> (uint64(63) - shift)


@serial
def _pack(values: np.ndarray, widths: np.ndarray, words: np.ndarray) -> None:
    position = 0
    for at in range(len(values)):
        write(words, position, values[at])
        position += widths[at]


@serial
def _unpack(words: np.ndarray, widths: np.ndarray, values: np.ndarray) -> None:
    position = 0
    for at in range(len(values)):
        values[at] = read(words, position, widths[at])
        position += widths[at]


def byte_count(widths: np.ndarray) -> int:
    """How many bytes values of these widths take."""
    return (int(widths.sum(dtype=np.int64)) + 7) // 8


def as_words(packed: np.ndarray) -> np.ndarray:
    """Packed bytes as the uint64 words that `read` takes."""
    words = np.zeros(len(packed) // 8 + 2, np.uint64)
    words.view(np.uint8)[: len(packed)] = packed
    return words


def pack(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Bytes holding each value in its own width. A value must fit its width."""
    size = byte_count(widths)
    words = np.zeros(size // 8 + 2, np.uint64)
    _pack(values.astype(np.uint64), widths.astype(np.uint8), words)
    return words.view(np.uint8)[:size]


def unpack(packed: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The uint64 values that `pack` was given."""
    if len(packed) != byte_count(widths):
        raise ValueError("packed bits of the wrong length")
    values = np.empty(len(widths), np.uint64)
    _unpack(as_words(packed), widths.astype(np.uint8), values)
    return values
