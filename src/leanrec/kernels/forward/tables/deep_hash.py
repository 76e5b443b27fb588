"""The vectors of `dhe`: each key's hashes, through a decoder whose BatchNorm is folded in."""

from typing import Any, NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.scratch import take
from leanrec.kernels.forward.layers import BLOCK, Layers, through
from leanrec.kernels.forward.tables.codes import fill_levels


class Decoder(NamedTuple):
    """With `gaussian`, the hashes are paired into normal deviates."""

    hashes: np.ndarray
    gaussian: int
    layers: Layers


@inline
def _box_muller(code: np.ndarray) -> None:
    half = len(code) // 2
    for at in range(half):
        radius = np.sqrt(-2 * np.log((code[at] + 1.0) / 2))
        angle = np.pi * code[half + at]
        code[at] = radius * np.cos(angle)
        code[half + at] = radius * np.sin(angle)


@serial
def decode_keys(
    scratch: Any, decoder: Decoder, keys: np.ndarray, side: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the vectors of a few salted keys. `side` may have no columns."""
    hashes = decoder.hashes.shape[1]
    first_side = decoder.layers.shapes[0, 0] - side.shape[1]
    codes = take(scratch, (len(keys), hashes + side.shape[1]), np.float32)
    for at in range(len(keys)):
        fill_levels(keys[at], decoder.hashes, codes[at, :hashes])
        if decoder.gaussian:
            _box_muller(codes[at, :hashes])
        for axis in range(side.shape[1]):
            codes[at, first_side + axis] = side[at, axis]
    values = through(scratch, decoder.layers, 0, len(decoder.layers.shapes), codes)
    for at in range(len(keys)):
        for axis in range(out.shape[1]):
            out[at, axis] = values[at, axis]


@threaded
def decode(
    task: int, tasks: int, decoder: Decoder, keys: np.ndarray, side: np.ndarray, out: np.ndarray
) -> None:
    """`decode_keys` for any number of them."""
    first, last = share(task, tasks, len(keys))
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        decode_keys(None, decoder, keys[start:stop], side[start:stop], out[start:stop])
