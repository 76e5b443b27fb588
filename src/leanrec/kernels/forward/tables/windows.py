"""ROBE's blocks, each a window on two neighbouring rows of its array.

`pairs` is `[ids, blocks, 2 * block]`. Of a block's `turn`, the lowest bit is its sign and the
rest is where its window starts. A vector is its blocks end to end, the last cut to fit.
"""

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import share, threaded
from leanrec.kernels.compiler.simd import LANES, load, splat, store


@threaded
def windows_into(
    task: int, tasks: int, pairs: np.ndarray, turns: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the vectors."""
    _, blocks, both = pairs.shape
    size = both // 2
    width = out.shape[1]
    first, last = share(task, tasks, len(out))
    for block in range(blocks):
        length = min(size, width - block * size)
        for column in range(0, length, LANES):
            left = length - column
            for at in range(first, last):
                turn = turns[at, block]
                window = load(pairs, (at * blocks + block) * both + (turn >> 1) + column, left)
                sign = splat(float32(1 - 2 * (turn & 1)))
                store(out, at * width + block * size + column, left, sign * window)


@threaded
def window_grads(
    task: int, tasks: int, grads: np.ndarray, turns: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the gradient of `pairs`, given the vectors' `grads`."""
    _, blocks, both = out.shape
    size = both // 2
    width = grads.shape[1]
    first, last = share(task, tasks, len(out))
    out[first:last].fill(0)
    for block in range(blocks):
        length = min(size, width - block * size)
        for column in range(0, length, LANES):
            left = length - column
            for at in range(first, last):
                turn = turns[at, block]
                grad = load(grads, at * width + block * size + column, left)
                sign = splat(float32(1 - 2 * (turn & 1)))
                store(out, (at * blocks + block) * both + (turn >> 1) + column, left, sign * grad)
