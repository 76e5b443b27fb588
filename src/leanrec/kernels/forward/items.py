"""Rounding vectors to the integers that `top_k` multiplies, and a retriever's queries."""

from typing import Any

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.simd import LANES
from leanrec.kernels.forward.layers import BLOCK, Layers, through
from leanrec.kernels.forward.top_k import Tiles
from leanrec.kernels.forward.unit import store_unit

ITEM_UNIT = 127
QUERY_UNIT = 8191
"""What a vector's largest weight is rounded to. The products' sum then fits in 32 bits."""


@inline
def _scale(vector: np.ndarray, unit: int) -> float:
    largest = float32(1e-20)
    for value in vector:
        largest = max(largest, abs(value))
    return largest / float32(unit)


@serial
def store_items(vectors: np.ndarray, first: int, tiles: Tiles) -> None:
    """Round the vectors of the items from `first` into their tiles."""
    for at in range(len(vectors)):
        tile, lane = divmod(first + at, LANES)
        scale = tiles.scales[first + at] = _scale(vectors[at], ITEM_UNIT)
        for axis in range(vectors.shape[1]):
            tiles.codes[tile, axis >> 1, lane, axis & 1] = np.rint(vectors[at, axis] / scale)


@serial
def load_items(tiles: Tiles, items: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the items' vectors, as they were rounded."""
    for at in range(len(items)):
        tile, lane = divmod(items[at], LANES)
        for axis in range(out.shape[1]):
            code = tiles.codes[tile, axis >> 1, lane, axis & 1]
            out[at, axis] = float32(code) * tiles.scales[items[at]]


@serial
def round_queries(vectors: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """Fill the int16 `codes`, which start as zeros, and each query's scale."""
    for at in range(len(vectors)):
        scale = scales[at] = _scale(vectors[at], QUERY_UNIT)
        for axis in range(vectors.shape[1]):
            codes[at, axis] = np.rint(vectors[at, axis] / scale)


@serial
def encode_some(
    scratch: Any, layers: Layers, length: float, views: np.ndarray, out: np.ndarray
) -> None:
    """Queries of this `length`: the first layer of the `views`, plus the tower of the others."""
    dim = out.shape[1]
    count = len(layers.shapes)
    directions = through(scratch, layers, 0, 1, views)
    tower = through(scratch, layers, 1, count, views)
    for at in range(len(out)):
        for axis in range(dim if count > 1 else 0):
            directions[at, axis] += tower[at, axis]
        store_unit(directions, at * directions.shape[1], dim, out, at * dim)
        for axis in range(dim):
            out[at, axis] *= float32(length)


@threaded
def encode(
    task: int, tasks: int, layers: Layers, length: float, views: np.ndarray, out: np.ndarray
) -> None:
    """`encode_some` for all the histories."""
    first, last = share(task, tasks, len(out))
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        encode_some(None, layers, length, views[start:stop], out[start:stop])
