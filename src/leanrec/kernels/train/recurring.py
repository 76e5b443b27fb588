"""The first dense layer's part for the fields that have few distinct IDs in a batch.

Each distinct row is multiplied by its part of the layer once, and every example adds the product
that it needs. `matrix`, `index`, `vocabs` and `starts` are as in `sums`, and `weight` is `[units,
fields, dim]`. Such a field is a run of rows in the matrix, and a run among the products.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import aligned, inline, phased, serial, share, threaded
from leanrec.kernels.compiler.simd import LANES, claim, load, prefetch, store
from leanrec.kernels.forward.product import load_two, multiply, per_word, store_two

_TILE = 4 * LANES  # units that are worked on together, so that their products stay in cache
_AHEAD = 32  # examples
_LEAST_WORK = 1_000_000  # multiplications per field below which the extra calls cost more
_MANY_FIELDS = 128  # from which they share that cost
_FEW = 0.45, 0.06  # distinct rows per example, in float32 and in bfloat16

RUN = np.dtype([(name, np.int64) for name in ("field", "first_row", "first_product", "rows")])


class Operands(NamedTuple):
    """What `forward` and `backward` both read."""

    matrix: np.ndarray
    weight: np.ndarray
    runs: np.ndarray
    places: np.ndarray
    """`[examples, runs]`, which `forward` fills: where each product starts in a tile."""


@serial
def _split(vocabs: np.ndarray, starts: np.ndarray, most: float) -> tuple[np.ndarray, np.ndarray]:
    runs = np.empty(len(vocabs), RUN)
    many = np.empty(len(vocabs), np.int64)
    count = products = 0
    for field, vocab in enumerate(vocabs):
        rows = starts[vocab + 1] - starts[vocab]
        if rows > most:
            many[field - count] = field
        else:
            run = runs[count]
            run["field"] = field
            run["first_row"] = starts[vocab]
            run["first_product"] = products
            run["rows"] = rows
            count += 1
            products += rows
    return runs[:count], many[: len(vocabs) - count]


def split(
    vocabs: np.ndarray, starts: np.ndarray, batch: int, units: int, dim: int, half: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The runs, and the other fields, which are better off with an ordinary product."""
    sharers = len(vocabs) // 16 if len(vocabs) >= _MANY_FIELDS else 1
    worth = dim >= 8 and batch * units * dim * sharers >= _LEAST_WORK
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
def _multiply_runs(task: int, tasks: int, given: Operands, out: np.ndarray) -> None:
    """The runs' products, into `[tiles, products * _TILE]`."""
    units, _, dim = given.weight.shape
    width = given.matrix.shape[1]
    turned = aligned(dim * _TILE)
    sums = aligned(_TILE * _TILE)
    turned.fill(0)
    for run in given.runs[task::tasks]:
        field = run["field"]
        for tile in range(len(out)):
            for unit in range(min(units - tile * _TILE, _TILE)):
                for axis in range(dim):
                    weight = given.weight[uint64(tile * _TILE + unit), field, axis]
                    turned[uint64(axis * _TILE + unit)] = weight
            for row in range(0, run["rows"], _TILE):
                count = min(run["rows"] - row, _TILE)
                to = tile * out.shape[1] + (run["first_product"] + row) * _TILE
                own = given.matrix.ravel(), (run["first_row"] + row) * width, width, 1
                multiply(own, (turned, 0, _TILE), (sums, 0, _TILE), (count, dim, _TILE), False)
                for at in range(0, count * _TILE, 2 * LANES):
                    store_two(out, to + at, LANES, *load_two(sums, at, LANES))


@serial
def _add_products(
    task: int,
    tasks: int,
    given: Operands,
    products: np.ndarray,
    index: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    runs = given.runs
    places = given.places
    tiles, size = products.shape
    units = out.shape[1]
    first, last = share(task, tasks, len(out))
    for block in range(first, last, _TILE):
        for run in range(len(runs)):
            rows = index[runs[run]["field"]]
            shift = runs[run]["first_product"] - runs[run]["first_row"]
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
    tasks: int, given: Operands, index: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    """Fill in `places`, and write the runs' part of the layer plus `bias`, which may be empty."""
    size = (given.runs[-1]["first_product"] + given.runs[-1]["rows"]) * _TILE
    tiles = -(-len(given.weight) // _TILE)
    products = aligned(tiles * size // per_word(out)).view(out.dtype).reshape(tiles, size)
    fork(_multiply_runs, tasks, (given, products))
    fork(_add_products, tasks, (given, products, index, bias, out))


@serial
def _run_grads(
    given: Operands,
    run: np.void,
    column: int,
    grads: np.ndarray,
    recurring_grads: np.ndarray,
    weight_grad: np.ndarray,
) -> None:
    """From the `grads` of the products for the tile of units that starts at `column`."""
    units, fields, dim = given.weight.shape
    width = given.matrix.shape[1]
    field = run["field"]
    source = run["first_product"]
    count = min(units - column, _TILE)
    capacity = recurring_grads.shape[1]
    lines = aligned(_TILE * capacity)
    sums = aligned(dim * _TILE)
    own = (given.matrix.ravel(), run["first_row"] * width, 1, width)
    right = (grads, source * _TILE, _TILE)
    multiply(own, right, (sums, 0, _TILE), (dim, run["rows"], count), False)
    for unit in range(count):
        at = ((column + unit) * fields + field) * dim
        for axis in range(0, dim, LANES):
            store(lines, unit * capacity + axis, LANES, load(given.weight, at + axis, dim - axis))
        for axis in range(dim):
            weight_grad[uint64(column + unit), field, axis] = sums[uint64(axis * _TILE + unit)]
    left = (grads, source * _TILE, _TILE, 1)
    out = (recurring_grads.ravel(), source * capacity, capacity)
    multiply(left, (lines, 0, capacity), out, (run["rows"], count, dim), column > 0)


@threaded
def _backward(
    task: int,
    tasks: int,
    given: Operands,
    gradient: np.ndarray,
    grads: np.ndarray,
    recurring_grads: np.ndarray,
    weight_grad: np.ndarray,
) -> None:
    runs = given.runs
    places = given.places
    units = gradient.shape[1]
    if task >= len(runs):
        return
    for column in range(0, units, _TILE):
        for own in runs[task::tasks]:
            grads[own["first_product"] * _TILE :][: own["rows"] * _TILE].fill(0)
        for example in range(len(places)):
            for line in range(0, _TILE, LANES * per_word(gradient)):
                prefetch(gradient, (example + _AHEAD) * units + column + line)
            prefetch(places, (example + _AHEAD) * len(runs))
            grad = _load_tile(gradient, example * units + column, units - column)
            for run in range(uint64(task), uint64(len(runs)), uint64(tasks)):
                at = places[example, run]
                _store_tile(grads, at, _TILE, _plus_tile(grad, grads, at))
        for own in runs[task::tasks]:
            _run_grads(given, own, column, grads, recurring_grads, weight_grad)


def backward(given: Operands, gradient: np.ndarray, weight_grad: np.ndarray) -> np.ndarray:
    """Write the runs' part of `weight_grad`. Gives their rows' gradients, in whole vectors."""
    products = sum(given.runs["rows"].tolist())
    recurring_grads = np.empty((products, -(-weight_grad.shape[2] // LANES) * LANES), np.float32)
    _backward(given, gradient, aligned(products * _TILE), recurring_grads, weight_grad)
    return recurring_grads
