"""Reading and updating a few rows of a large table: row-wise Adagrad with lazy L2 decay.

`state` is float64 `[rows, 2]`: the row's sum of mean squared gradients, and the clock when the row
was last brought up to date. The clock adds up `learning rate * L2` over the steps, so a row that
waited is multiplied by `exp(-(clock - then) / sqrt(sum))`, as if it had decayed at every step.
"""

import numpy as np
import torch
from numba import float32, prange
from torch import Tensor

from leanrec.kernels.jit import inline, share, threaded
from leanrec.kernels.simd import LANES, load, prefetch, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_AHEAD = 12


@inline
def _fetch(table: np.ndarray, state: np.ndarray, row: int) -> None:
    width = table.shape[1]
    prefetch(state, 2 * row)
    for column in range(0, width, LANES):
        prefetch(table, row * width + column)
    prefetch(table, row * width + width - 1)


@threaded
def _gather(
    tasks: int,
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    clock: float,
    out: np.ndarray,
) -> None:
    width = table.shape[1]
    for task in prange(tasks):
        first, last = share(task, tasks, len(rows))
        for at in range(first, last):
            _fetch(table, state, rows[min(at + _AHEAD, last - 1)])
            row = rows[at]
            decay = splat(np.exp(float32(state[row, 1] - clock) / np.sqrt(float32(state[row, 0]))))
            for column in range(0, width, LANES):
                values = load(table, row * width + column, width - column)
                store(out, at * width + column, width - column, values * decay)


@threaded
def _update(
    tasks: int,
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    clock: float,
    values: np.ndarray,
    gradient: np.ndarray,
    rate: float,
) -> None:
    width = table.shape[1]
    for task in prange(tasks):
        first, last = share(task, tasks, len(rows))
        for at in range(first, last):
            _fetch(table, state, rows[min(at + _AHEAD, last - 1)])
            row, squares = rows[at], splat(0.0)
            for column in range(0, width, LANES):
                slope = load(gradient, at * width + column, width - column)
                squares = squares + slope * slope
            summed = state[row, 0] + total(squares) / float32(width)
            state[row, 0], state[row, 1] = summed, clock
            step = splat(float32(rate) / np.sqrt(float32(summed)))
            for column in range(0, width, LANES):
                left, source = width - column, at * width + column
                moved = load(values, source, left) - step * load(gradient, source, left)
                store(table, row * width + column, left, moved)


def gather_plain(table: Tensor, state: Tensor, rows: Tensor, clock: float) -> Tensor:
    """`gather` in PyTorch alone."""
    summed, then = state[rows].unbind(1)
    return table.detach()[rows] * ((then - clock) * summed.rsqrt()).exp().float()[:, None]


def gather(table: Tensor, state: Tensor, rows: Tensor, clock: float) -> Tensor:
    """The table's `rows` as they stand at `clock`. Nothing is written."""
    if not use_kernels(table):
        return gather_plain(table, state, rows, clock)
    out = torch.empty(len(rows), table.shape[1])
    _gather(array(table), array(state), array(rows), clock, out.numpy())
    return out


def update_plain(
    table: Tensor,
    state: Tensor,
    rows: Tensor,
    clock: float,
    values: Tensor,
    gradient: Tensor,
    rate: float,
) -> None:
    """`update` in PyTorch alone."""
    summed = state[rows, 0] + gradient.square().mean(1)
    state[rows] = torch.stack([summed, torch.full_like(summed, clock)], 1)
    table.detach()[rows] = values.detach() - (rate * summed.rsqrt()).float()[:, None] * gradient


def update(
    table: Tensor,
    state: Tensor,
    rows: Tensor,
    clock: float,
    values: Tensor,
    gradient: Tensor,
    rate: float,
) -> None:
    """Step distinct `rows` from the `values` gathered at `clock`, against their summed gradient."""
    if not use_kernels(table):
        update_plain(table, state, rows, clock, values, gradient, rate)
    else:
        _update(
            array(table), array(state), array(rows), clock, array(values), array(gradient), rate
        )
