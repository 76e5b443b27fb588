"""Reading rows of several sizes, each through its size's projection."""

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import share, threaded
from leanrec.kernels.compiler.simd import LANES, load, splat, store


@threaded
def decode(
    task: int,
    tasks: int,
    choices: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    firsts: np.ndarray,
    projections: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the `rows`. `ProjectedRows` describes the other arrays."""
    width = out.shape[1]
    first, last = share(task, tasks, len(rows))
    for at in range(first, last):
        choice = choices[rows[at]]
        for column in range(0, width, LANES):
            left = width - column
            place = starts[rows[at]]
            summed = splat(0.0)
            for line in range(firsts[choice], firsts[choice + 1]):
                direction = load(projections, line * width + column, left)
                summed = summed + splat(float32(values[place])) * direction
                place += 1
            store(out, at * width + column, left, summed)
