"""A backbone's whole sum for inference, one example at a time, so no score depends on its batch.

`matrix` and `index` are as in `sums`.
"""

import numpy as np
from numba import float32, prange

from leanrec.kernels.jit import inline, serial, share, threaded
from leanrec.kernels.simd import LANES, load, splat, store, total

SLACK = _TILE = 4 * LANES
"""Floats that may be read past the last weight."""


@inline
def _layer(weights: np.ndarray, at: int, inputs: int, values: np.ndarray, out: np.ndarray) -> None:
    """`weights[at:]` holds the bias and then a line for each input, each of `len(out)` floats."""
    units = len(out)
    for column in range(0, units, _TILE):
        line, left = at + column, units - column
        a, b = load(weights, line, LANES), load(weights, line + LANES, LANES)
        c, d = load(weights, line + 2 * LANES, LANES), load(weights, line + 3 * LANES, LANES)
        for source in range(inputs):
            value, line = splat(values[source]), line + units
            a = a + value * load(weights, line, LANES)
            b = b + value * load(weights, line + LANES, LANES)
            if left > 2 * LANES:
                c = c + value * load(weights, line + 2 * LANES, LANES)
                d = d + value * load(weights, line + 3 * LANES, LANES)
        for tile, sums in ((0, a), (1, b), (2, c), (3, d)):
            if left > tile * LANES:
                store(out, column + tile * LANES, left - tile * LANES, sums)


@serial
def some_logits(
    matrix: np.ndarray,
    index: np.ndarray,
    dim: int,
    terms: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
    first: int,
    out: np.ndarray,
) -> None:
    """`terms` times 1, the linear sum, the pairwise sum and the tower, for examples from `first`.

    The tower has layers of `widths`, with ReLU between them.
    """
    width, fields = matrix.shape[1], len(index)
    longest = max(fields * dim, widths.max() if len(widths) else 0)
    values, spare = np.zeros(longest + 1, np.float32), np.empty(longest + 1, np.float32)
    for example in range(first, first + len(out)):
        linear, pairs = float32(0), splat(0.0)
        for column in range(0, dim, LANES):
            summed = splat(0.0)
            for field in range(fields):
                row = load(matrix, index[field, example] * width + column, dim - column)
                store(values, field * dim + column, dim - column, row)
                summed, pairs = summed + row, pairs + summed * row
        for field in range(fields if width > dim else 0):
            linear += matrix[index[field, example], dim]
        at, inputs = 0, fields * dim
        for layer in range(len(widths)):
            _layer(weights, at, inputs, values, spare[: widths[layer]])
            at, inputs = at + (inputs + 1) * widths[layer], widths[layer]
            least = float32(0 if layer < len(widths) - 1 else -np.inf)
            for unit in range(inputs):
                values[unit] = max(spare[unit], least)
        tower = values[0] if len(widths) else float32(0)
        sums = terms[1] * linear + terms[2] * total(pairs) + terms[3] * tower
        out[example - first] = terms[0] + sums


@threaded
def logits(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    dim: int,
    terms: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """`some_logits` for all the examples."""
    for task in prange(tasks):
        first, last = share(task, tasks, len(out))
        some_logits(matrix, index, dim, terms, widths, weights, first, out[first:last])


@serial
def sigmoid(logits: np.ndarray) -> np.ndarray:
    """float64. A logit that is no number, from weights that overflow, counts as 0."""
    out = np.empty(len(logits))
    for at in range(len(out)):
        out[at] = 0.5 if np.isnan(logits[at]) else 1 / (1 + np.exp(-np.float64(logits[at])))
    return out
