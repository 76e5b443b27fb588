"""Opening a bundle: from its read-only image to the arrays that the scoring kernels take.

The image is about as small as the model's file. A list of steps, which `export.bundle.image`
writes, undoes its compression. It is part of the library, so nothing here checks it.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int64, uint64

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import array_at
from leanrec.kernels.ids.bits import read, write
from leanrec.kernels.ids.find import SET

INFLATE, ADD_UP, MULTIPLY, PICK, SPREAD_KEYS = range(5)
STEP = np.dtype([("kind", np.int64), ("count", np.int64), ("places", np.int64, 6)])
"""A place is an offset in the model's memory or, with all its bits flipped, in the image."""

# Deflate's state: a bit position, each symbol's code length, and two Huffman codes.
_LENGTHS, _LITERALS, _DISTANCES, WORK = 1, 321, 625, 675
_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15], np.uint8)
_END = 256


class Packed(NamedTuple):
    """The `steps` are themselves deflated, from byte `steps_from` of the image."""

    image: np.ndarray
    memory: np.ndarray
    work: np.ndarray
    steps: np.ndarray
    steps_from: int


@serial
def _bits(image: np.ndarray, work: np.ndarray, width: int) -> int:
    work[0] += width
    return int64(read(image, work[0] - width, width))


@serial
def _make_code(work: np.ndarray, code: int, first: int, count: int) -> None:
    """A code is how many symbols have each length below 16, and then the symbols in order."""
    at = uint64(code + 16)
    for length in range(1, 16):
        before = at
        for symbol in range(count):
            if work[uint64(_LENGTHS + first + symbol)] == length:
                work[at] = symbol
                at += uint64(1)
        work[uint64(code + length)] = at - before


@serial
def _symbol(image: np.ndarray, work: np.ndarray, code: int) -> int:
    bits = int64(read(image, work[0], 15))
    rank = length = 0
    symbols = code + 16
    while True:
        rank = 2 * rank + (bits >> length & 1)
        length += 1
        count = work[uint64(code + length)]
        if rank < count:
            work[0] += length
            return work[uint64(symbols + rank)]
        rank -= count
        symbols += count


@inline
def _read_codes(image: np.ndarray, work: np.ndarray, fixed: bool) -> None:
    literals = 288 if fixed else 257 + _bits(image, work, 5)
    count = literals + (30 if fixed else 1 + _bits(image, work, 5))
    if not fixed:
        given = 4 + _bits(image, work, 4)
        for at in range(len(_ORDER)):
            work[_LENGTHS + _ORDER[at]] = _bits(image, work, 3 * (at < given))
        _make_code(work, _LITERALS, 0, len(_ORDER))
    length = times = 0
    for at in range(count):
        if fixed:
            length = 5 if at >= literals else 8 + (at >= 144) - 2 * (at >= 256) + (at >= 280)
        elif times:
            times -= 1
        else:
            symbol = _symbol(image, work, _LITERALS)
            if symbol != 16:
                length = symbol if symbol < 16 else 0
            if symbol >= 16:
                is_long = symbol == 18
                times = 2 + 8 * is_long + _bits(image, work, symbol - 14 + 3 * is_long)
        work[uint64(_LENGTHS + at)] = length
    _make_code(work, _LITERALS, 0, literals)
    _make_code(work, _DISTANCES, literals, count - literals)


@serial
def _extended(image: np.ndarray, work: np.ndarray, symbol: int, shift: int) -> int:
    """A length or a distance, less the least one. Each `1 << shift` symbols take a further bit."""
    extra = (symbol >> shift) - 1
    if extra < 1:
        return symbol
    return ((symbol - (extra << shift)) << extra) + _bits(image, work, extra)


@serial
def _inflate(image: np.ndarray, work: np.ndarray, start: int, address: int, stride: int) -> None:
    """RFC 1951, from byte `start` of the image to every `stride`-th byte from the `address`."""
    out = array_at(address, 2**62, np.uint8)
    work[0] = 8 * start
    at = last = 0
    while not last:
        last = _bits(image, work, 1)
        form = _bits(image, work, 2)
        if form == 0:
            work[0] = (work[0] + 7) & -8
            for _ in range(_bits(image, work, 32) & 0xFFFF):
                out[uint64(at)] = _bits(image, work, 8)
                at += stride
            continue
        _read_codes(image, work, form == 1)
        while True:
            symbol = _symbol(image, work, _LITERALS)
            if symbol == _END:
                break
            if symbol < _END:
                out[uint64(at)] = symbol
                at += stride
                continue
            length = 258 if symbol == 285 else 3 + _extended(image, work, symbol - 257, 2)
            back = (1 + _extended(image, work, _symbol(image, work, _DISTANCES), 1)) * stride
            for _ in range(length):
                out[uint64(at)] = out[uint64(at - back)]
                at += stride


@inline
def _spread_keys(count: int, places: np.ndarray) -> None:
    """From the Elias-Fano form that a file has, to the directory and low bits of `ids.find`."""
    directory = array_at(places[0], 2**60, np.uint32)
    words = array_at(places[1], 2**59, np.uint64)
    sets = array_at(places[2], count, SET)
    shapes = array_at(places[3], (count, 2), np.int64)
    lows = array_at(places[4], 2**59, np.uint64)
    unary = array_at(places[5], 2**59, np.uint64)
    low_at = unary_at = 0
    for number in range(count):
        entry = sets[number]
        width = shapes[number, 1]
        kept = uint64(entry["low_bits"])
        first = uint64(entry["directory_at"] + 1)
        start = unary_at
        for at in range(shapes[number, 0]):
            while not read(unary, unary_at, 1):
                unary_at += 1
            value = uint64(unary_at - start - at) << uint64(width) | read(lows, low_at, width)
            unary_at += 1
            low_at += width
            bucket = value >> kept
            write(words, entry["bits_at"] + at * int64(kept), value - (bucket << kept))
            directory[first + bucket] += 1
        for bucket in range(first, first + uint64(entry["buckets"])):
            directory[bucket] += directory[bucket - uint64(1)]


@serial
def unpack(packed: Packed) -> int:
    """Fill the model's memory."""
    image = packed.image
    work = packed.work
    packed.memory.fill(0)
    _inflate(image, work, packed.steps_from, int64(packed.steps.ctypes.data), 1)
    for step in packed.steps:
        count = step["count"]
        places = step["places"]
        start = ~places[1]
        for at in range(len(places)):
            base = image.ctypes.data if places[at] < 0 else packed.memory.ctypes.data
            places[at] = int64(base) + max(places[at], ~places[at])
        floats = array_at(places[0], count, np.float32)
        if step["kind"] == INFLATE:
            _inflate(image, work, start, places[0], count)
        elif step["kind"] == ADD_UP:
            sums = array_at(places[0], count, np.int64)
            for at in range(1, count):
                sums[at] += sums[at - 1]
        elif step["kind"] == MULTIPLY:
            for at in range(count):
                floats[at] *= float32(array_at(places[1], count, np.int8)[at])
        elif step["kind"] == PICK:
            for at in range(count):
                choice = array_at(places[1], count, np.uint16)[at]
                floats[at] = array_at(places[2], 2**16, np.float32)[choice]
        else:
            _spread_keys(count, places)
    return 0
