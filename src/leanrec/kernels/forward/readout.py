"""A factorisation machine's terms for a model of several outputs.

An example's fields are pooled once: into the sum of their rows, and for each axis the sum of its
products over all pairs of fields. Each output is a weighted sum of that, so rows do not grow with
the outputs. See Blondel et al., Multi-output Polynomial Networks and Factorization Machines, 2017.

`matrix` and `index` are as in `sums`. `weights` is `[outputs, width + axes]`, where `axes` is the
vectors' size, or 0 for a model with no pairwise term.
"""

import numpy as np

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, load, splat, store, total

NO_READOUT = np.empty((0, 0), np.float32)


@inline
def pool(matrix: np.ndarray, index: np.ndarray, example: int, out: np.ndarray) -> None:
    """Fill the `width + axes` floats of `out`."""
    width = matrix.shape[1]
    for column in range(0, width, LANES):
        summed = splat(0.0)
        squares = splat(0.0)
        for field in range(len(index)):
            values = load(matrix, index[field, example] * width + column, width - column)
            summed = summed + values
            squares = squares + values * values
        store(out, column, width - column, summed)
        if width + column < len(out):
            products = splat(0.5) * (summed * summed - squares)
            store(out, width + column, len(out) - width - column, products)


@inline
def read_out(pooled: np.ndarray, weights: np.ndarray, output: int) -> float:
    """One output's weighted sum."""
    summed = splat(0.0)
    for column in range(0, len(pooled), LANES):
        left = len(pooled) - column
        own = load(weights, output * len(pooled) + column, left)
        summed = summed + load(pooled, column, left) * own
    return total(summed)


@threaded
def add_readout(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    pooled: np.ndarray,
    raw: np.ndarray,
) -> None:
    """Fill `pooled`, and add to the `[batch, outputs]` of `raw`."""
    first, last = share(task, tasks, len(raw))
    for example in range(first, last):
        pool(matrix, index, example, pooled[example])
        for output in range(len(weights)):
            raw[example, output] += read_out(pooled[example], weights, output)
