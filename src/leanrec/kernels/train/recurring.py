"""The first dense layer's part for the fields that have few distinct IDs in a batch.

Each distinct row is multiplied by its part of the layer once, and every example adds the product
that it needs. `matrix`, `index`, `vocabs` and `starts` are as in `sums`, and `weight` is `[units,
fields, dim]`. Each of `runs` is a field, its first row in the matrix and among the products, and
how many rows it has. `places[example, run]` is where the example's product starts in a tile.
"""

from typing import Any

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import aligned, inline, phased, serial, share, threaded
from leanrec.kernels.compiler.simd import LANES, claim, load, prefetch, store
from leanrec.kernels.train.product import load_two, multiply, per_word, store_two

_TILE = 4 * LANES  # units that are worked on together, so that their products stay in cache
_AHEAD = 32  # examples
_LEAST_WORK = 1_000_000  # multiplications per field below which the extra calls cost more
_FEW = 0.45, 0.06  # distinct rows per example, in float32 and in bfloat16


@serial
def _split(vocabs: np.ndarray, starts: np.ndarray, most: float) -> tuple[np.ndarray, np.ndarray]:
    runs = np.empty((len(vocabs), 4), np.int64)
    many = np.empty(len(vocabs), np.int64)
    count = products = 0
    for field, vocab in enumerate(vocabs):
        rows = starts[vocab + 1] - starts[vocab]
        if rows > most:
            many[field - count] = field
        else:
            runs[count] = field, starts[vocab], products, rows
            count = count + 1
            products = products + rows
    return runs[:count], many[: len(vocabs) - count]


def split(
    vocabs: np.ndarray, starts: np.ndarray, batch: int, units: int, dim: int, half: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The runs, and the other fields, which are better off with the plain product."""
    worth = dim >= 8 and batch * units * dim >= _LEAST_WORK
    return _split(vocabs, starts, batch * _FEW[half] if worth else -1.0)


@inline
def _load_tile(floats: np.ndarray, at: int, count: int) -> Any:
    a = load(floats, at, count)
    b = load(floats, at + LANES, count - LANES)
    c = load(floats, at + 2 * LANES, count - 2 * LANES)
    return a, b, c, load(floats, at + 3 * LANES, count - 3 * LANES)


@inline
def _plus_tile(tile: Any, floats: np.ndarray, at: int) -> Any:
    a, b = load_two(floats, at, LANES)
    c, d = load_two(floats, at + 2 * LANES, LANES)
    return tile[0] + a, tile[1] + b, tile[2] + c, tile[3] + d


@inline
def _store_tile(floats: np.ndarray, at: int, count: int, tile: Any) -> None:
    for part in range(4):
        if count > part * LANES:
            store(floats, at + part * LANES, count - part * LANES, tile[part])


@serial
def _multiply_runs(
    task: int, tasks: int, matrix: np.ndarray, weight: np.ndarray, runs: np.ndarray, out: np.ndarray
) -> None:
    """The runs' products, into `[tiles, products * _TILE]`."""
    units, _, dim = weight.shape
    width = matrix.shape[1]
    turned, sums = aligned(dim * _TILE), aligned(_TILE * _TILE)
    turned.fill(0)
    for field, first, target, rows in runs[task::tasks]:
        for tile in range(len(out)):
            for unit in range(min(units - tile * _TILE, _TILE)):
                for axis in range(dim):
                    turned[uint64(axis * _TILE + unit)] = weight[
                        uint64(tile * _TILE + unit), field, axis
                    ]
            for row in range(0, rows, _TILE):
                count = min(rows - row, _TILE)
                to = tile * out.shape[1] + (target + row) * _TILE
                own = matrix.ravel(), (first + row) * width, width, 1
                multiply(own, (turned, 0, _TILE), (sums, 0, _TILE), (count, dim, _TILE), False)
                for at in range(0, count * _TILE, 2 * LANES):
                    store_two(out, to + at, LANES, *load_two(sums, at, LANES))


@serial
def _add_products(
    task: int,
    tasks: int,
    products: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    index: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    tiles, size = products.shape
    units = out.shape[1]
    first, last = share(task, tasks, len(out))
    for block in range(first, last, _TILE):
        for run in range(len(runs)):
            rows = index[runs[run, 0]]
            shift = runs[run, 2] - runs[run, 1]
            for line in range(0, _TILE, LANES):
                prefetch(rows, block + _TILE + line)
                claim(places, (block + _TILE) * len(runs) + run * _TILE + line)
            for example in range(uint64(block), uint64(min(block + _TILE, last))):
                places[example, run] = (rows[example] + shift) * _TILE
    for tile in range(tiles):
        own = _load_tile(bias, tile * _TILE, len(bias) - tile * _TILE)
        for example in range(first, last):
            to = example * units + tile * _TILE
            sums = own
            for line in range(0, _TILE, LANES * per_word(out)):
                claim(out, to + _AHEAD * units + line)
            for run in range(len(runs)):
                sums = _plus_tile(sums, products, tile * size + places[uint64(example), run])
            _store_tile(out, to, units - tile * _TILE, sums)


@phased
def forward(
    tasks: int,
    matrix: np.ndarray,
    weight: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    index: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill in `places`, and write the runs' part of the layer plus `bias`, which may be empty."""
    units = len(weight)
    size = (runs[-1, 2] + runs[-1, 3]) * _TILE
    tiles = -(-units // _TILE)
    products = aligned(tiles * size // per_word(out)).view(out.dtype).reshape(tiles, size)
    fork(_multiply_runs, tasks, (matrix, weight, runs, products))
    fork(_add_products, tasks, (products, runs, places, index, bias, out))


@serial
def _run_grads(
    matrix: np.ndarray,
    weight: np.ndarray,
    run: np.ndarray,
    column: int,
    grads: np.ndarray,
    recurring_grads: np.ndarray,
    weight_grad: np.ndarray,
) -> None:
    """From the `grads` of the products for the tile of units that starts at `column`."""
    units, fields, dim = weight.shape
    width = matrix.shape[1]
    field, first, source, rows = run
    count = min(units - column, _TILE)
    capacity = recurring_grads.shape[1]
    lines, sums = aligned(_TILE * capacity), aligned(dim * _TILE)
    own = (matrix.ravel(), first * width, 1, width)
    pulls = (grads, source * _TILE, _TILE)
    multiply(own, pulls, (sums, 0, _TILE), (dim, rows, count), False)
    for unit in range(count):
        at = ((column + unit) * fields + field) * dim
        for axis in range(0, dim, LANES):
            store(lines, unit * capacity + axis, LANES, load(weight, at + axis, dim - axis))
        for axis in range(dim):
            weight_grad[uint64(column + unit), field, axis] = sums[uint64(axis * _TILE + unit)]
    left = (grads, source * _TILE, _TILE, 1)
    out = (recurring_grads.ravel(), source * capacity, capacity)
    multiply(left, (lines, 0, capacity), out, (rows, count, dim), column > 0)


@threaded
def _backward(
    task: int,
    tasks: int,
    few: tuple,
    gradient: np.ndarray,
    grads: np.ndarray,
    recurring_grads: np.ndarray,
    weight_grad: np.ndarray,
) -> None:
    matrix, weight, runs, places = few
    units = gradient.shape[1]
    for column in range(0, units if task < len(runs) else 0, _TILE):
        for run in range(task, len(runs), tasks):
            grads[runs[run, 2] * _TILE : (runs[run, 2] + runs[run, 3]) * _TILE].fill(0)
        for example in range(len(places)):
            for line in range(0, _TILE, LANES * per_word(gradient)):
                prefetch(gradient, (example + _AHEAD) * units + column + line)
            prefetch(places, (example + _AHEAD) * len(runs))
            grad = _load_tile(gradient, example * units + column, units - column)
            for run in range(uint64(task), uint64(len(runs)), uint64(tasks)):
                at = places[example, run]
                _store_tile(grads, at, _TILE, _plus_tile(grad, grads, at))
        for run in range(task, len(runs), tasks):
            _run_grads(matrix, weight, runs[run], column, grads, recurring_grads, weight_grad)


def backward(few: tuple, gradient: np.ndarray, weight_grad: np.ndarray) -> np.ndarray:
    """Write the runs' part of `weight_grad`. Gives the gradients of their rows, in whole vectors.

    `few` is the matrix, the weight, the runs and the places, as `forward` had them.
    """
    products = few[2].item(-1, 2) + few[2].item(-1, 3)
    recurring_grads = np.empty((products, -(-weight_grad.shape[2] // LANES) * LANES), np.float32)
    _backward(few, gradient, aligned(products * _TILE), recurring_grads, weight_grad)
    return recurring_grads
