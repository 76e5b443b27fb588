"""`forward.readout` backwards.

With `a` and `b` as the gradients of the summed rows and of the summed products, each field's row
has the gradient `a + b * (sum - row)`. So two vectors for each example serve all of its fields.
"""

import numpy as np

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, splat, store


@threaded
def readout_grads(
    task: int,
    tasks: int,
    grads: np.ndarray,
    weights: np.ndarray,
    width: int,
    pooled: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Turn `pooled` into `a + b * sum` and `b`. `parts` has the weights' gradient, by task."""
    outputs, size = weights.shape
    back = np.empty(size, np.float32)
    first, last = share(task, tasks, len(grads))
    for example in range(first, last):
        own = pooled[example]
        for column in range(0, size, LANES):
            left = size - column
            summed = splat(0.0)
            for output in range(outputs):
                grad = splat(grads[example, output])
                at = output * size + column
                summed = summed + grad * load(weights, at, left)
                add(parts, task * weights.size + at, left, grad * load(own, column, left))
            store(back, column, left, summed)
        for column in range(0, width, LANES):
            products = load(back, width + column, size - width - column)
            left = width - column
            store(own, column, left, load(back, column, left) + products * load(own, column, left))
        for column in range(width, size, LANES):
            store(own, column, size - column, load(back, column, size - column))


@inline
def add_pooled_grads(
    pooled: np.ndarray, rows: np.ndarray, first: int, values: np.ndarray, out: np.ndarray
) -> None:
    """Add one field's gradients to those of its vocabulary, whose `values` begin at row `first`."""
    width = out.shape[1]
    size = pooled.shape[1]
    for column in range(0, width, LANES):
        left = width - column
        for example in range(len(rows)):
            at = (rows[example] - first) * width + column
            products = load(pooled, example * size + width + column, size - width - column)
            shared = load(pooled, example * size + column, left)
            add(out, at, left, shared - products * load(values, at, left))
