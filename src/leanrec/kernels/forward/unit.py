"""Scaling vectors to unit length, and the gradient of that.

A unit vector cannot grow, so its gradient loses the part that points along it.
"""

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, load, multiply_add, splat, store, total

TINY = 1e-12
"""Added to a squared length, so that a vector of zeros stays as it is."""


@inline
def dot(left: np.ndarray, left_at: int, right: np.ndarray, right_at: int, count: int) -> float:
    """The dot product of `count` floats from each place."""
    summed = splat(0.0)
    for column in range(0, count, LANES):
        rest = count - column
        factor = load(left, left_at + column, rest)
        summed = multiply_add(factor, load(right, right_at + column, rest), summed)
    return total(summed)


@inline
def store_unit(source: np.ndarray, at: int, count: int, out: np.ndarray, to: int) -> float:
    """Write `count` floats as a unit vector. Gives the factor that made it one."""
    scale = float32(1) / np.sqrt(dot(source, at, source, at, count) + float32(TINY))
    for column in range(0, count, LANES):
        rest = count - column
        store(out, to + column, rest, splat(scale) * load(source, at + column, rest))
    return scale


@threaded
def unit_rows(
    task: int, tasks: int, matrix: np.ndarray, out: np.ndarray, scales: np.ndarray
) -> None:
    """The first floats of each row, as many as `out` has, as a unit vector."""
    dim = out.shape[1]
    first, last = share(task, tasks, len(out))
    for row in range(first, last):
        scales[row] = store_unit(matrix, row * matrix.shape[1], dim, out, row * dim)


@threaded
def unit_grads(
    task: int, tasks: int, units: np.ndarray, scales: np.ndarray, parts: np.ndarray, out: np.ndarray
) -> None:
    """The gradient of `unit_rows`' matrix. That of `units` is the sum of `parts`, left as zeros."""
    rows, dim = units.shape
    first, last = share(task, tasks, rows)
    for row in range(first, last):
        to = row * out.shape[1]
        products = splat(0.0)
        for column in range(0, dim, LANES):
            rest = dim - column
            grad = splat(0.0)
            for part in range(len(parts)):
                at = (part * parts.shape[1] + row) * dim + column
                grad = grad + load(parts, at, rest)
                store(parts, at, rest, splat(0.0))
            products = products + grad * load(units, row * dim + column, rest)
            store(out, to + column, rest, grad)
        along = splat(total(products))
        for column in range(0, dim, LANES):
            rest = dim - column
            across = load(out, to + column, rest) - along * load(units, row * dim + column, rest)
            store(out, to + column, rest, splat(scales[row]) * across)
