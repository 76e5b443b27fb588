"""Laying the fields' vectors side by side, in the type that the dense layers multiply.

Forward, threads share the examples. Backward, examples add into the same rows, so threads share
the vocabularies instead, and need no lock. `matrix`, `index` and `vocabs` are as in `sums`.
"""

import numpy as np

from leanrec.kernels.compiler.jit import share, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, store

_BLOCK = 32


@threaded
def stack_rows(
    task: int, tasks: int, matrix: np.ndarray, index: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out`, which is `[batch, fields, dim]`."""
    batch, fields, dim = out.shape
    width = matrix.shape[1]
    first, last = share(task, tasks, batch)
    for block in range(first, last, _BLOCK):
        for field in range(fields):
            for column in range(0, dim, LANES):
                for example in range(block, min(block + _BLOCK, last)):
                    row = load(matrix, index[field, example] * width + column, dim - column)
                    store(out, (example * fields + field) * dim + column, dim - column, row)


@threaded
def stack_grads(
    task: int,
    tasks: int,
    gradient: np.ndarray,
    index: np.ndarray,
    vocabs: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the `gradient` of the stacked vectors into `out`, the matrix's."""
    batch, fields, dim = gradient.shape
    width = out.shape[1]
    for block in range(0, batch, _BLOCK):
        for field in range(fields):
            if vocabs[field] % tasks != task:
                continue
            for column in range(0, dim, LANES):
                left = dim - column
                for example in range(block, min(block + _BLOCK, batch)):
                    at = index[field, example] * width + column
                    grad = load(gradient, (example * fields + field) * dim + column, left)
                    add(out, at, left, grad)
