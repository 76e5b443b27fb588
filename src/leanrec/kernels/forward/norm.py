"""Batch normalisation and Mish in one, for rows that each stand for several examples.

`shares` is each row's part of the batch, and sums to 1. With it, the result and its gradients are
those of the batch in which every row is repeated. Each way takes two passes, because the second
needs sums over all rows. A thread writes its part of those to its own `sums[task]`.
"""

from typing import Any

import numpy as np

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, add, exp, load, splat, store


@inline
def _keep(mine: np.ndarray, out: np.ndarray) -> None:
    for line in range(2):
        for column in range(out.shape[1]):
            out[line, column] = mine[line, column]


@threaded
def sum_moments(
    task: int, tasks: int, values: np.ndarray, shares: np.ndarray, sums: np.ndarray
) -> None:
    """Each thread's weighted sums of `x - x[0]` and of its square. The shift keeps precision."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    mine = np.zeros((2, width + LANES), np.float32)
    for row in range(first, last):
        for column in range(0, width, LANES):
            left = width - column
            apart = load(values, row * width + column, left) - load(values, column, left)
            weighted = apart * splat(shares[row])
            add(mine, column, LANES, weighted)
            add(mine, width + LANES + column, LANES, weighted * apart)
    _keep(mine, sums[task])


@inline
def mish(z: Any) -> Any:
    """Of a vector: `z * tanh(softplus(z))`, where `tanh(softplus(z)) = n / (n + 2)`."""
    e = exp(z)
    n = e * (e + splat(2.0))
    return z * n / (n + splat(2.0))


@threaded
def affine_mish(
    task: int, tasks: int, values: np.ndarray, affine: np.ndarray, out: np.ndarray
) -> None:
    """`mish(x * affine[0] + affine[1])`"""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at = row * width + column
            left = width - column
            z = load(values, at, left) * load(affine, column, left)
            z = z + load(affine, width + column, left)
            store(out, at, left, mish(z))


@threaded
def mish_grads(
    task: int,
    tasks: int,
    values: np.ndarray,
    affine: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Mish's backward pass, and each thread's sums of it and of it times `x - affine[2]`."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    mine = np.zeros((2, width + LANES), np.float32)
    one = splat(1.0)
    two = splat(2.0)
    four = splat(4.0)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at = row * width + column
            left = width - column
            x = load(values, at, left)
            z = x * load(affine, column, left) + load(affine, width + column, left)
            e = exp(z)
            n = e * (e + two)
            inverse = one / (n + two)
            grad = (n + four * z * (e * (e + one) * inverse)) * inverse * load(gradient, at, left)
            store(out, at, left, grad)
            add(mine, column, LANES, grad)
            centred = x - load(affine, 2 * width + column, left)
            add(mine, width + LANES + column, LANES, grad * centred)
    _keep(mine, sums[task])


@threaded
def norm_grads(
    task: int,
    tasks: int,
    values: np.ndarray,
    shares: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """From Mish's gradient to that of `x`: `out * terms[0] - share * (terms[1] + x * terms[2])`."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at = row * width + column
            left = width - column
            pull = load(values, at, left) * load(terms, 2 * width + column, left)
            pull = (pull + load(terms, width + column, left)) * splat(shares[row])
            store(out, at, left, load(out, at, left) * load(terms, column, left) - pull)
