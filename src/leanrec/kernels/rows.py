"""Reading and updating a few rows of a large table: row-wise Adagrad with lazy L2 decay.

`records` is `[rows, width + 2]`, so that one trip to memory fetches a row's weights, its sum of
mean squared gradients, and the clock when it was last written. The clock adds up
`learning rate * L2` over the steps. A row that waited is multiplied by
`exp(-(clock - then) / sqrt(sum))`, as if it had decayed at every step.
"""

import numpy as np
import torch
from numba import float32, prange
from torch import Tensor

from leanrec.kernels.jit import inline, share, threaded
from leanrec.kernels.simd import LANES, load, prefetch, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_AHEAD = 16


@inline
def _fetch(records: np.ndarray, row: int) -> None:
    size = records.shape[1]
    for column in range(0, size, LANES):
        prefetch(records, row * size + column)
    prefetch(records, row * size + size - 1)


@inline
def _decay(records: np.ndarray, row: int, width: int, clock: float) -> float:
    return np.exp((records[row, width + 1] - float32(clock)) / np.sqrt(records[row, width]))


@threaded
def _gather(
    tasks: int, records: np.ndarray, rows: np.ndarray, clock: float, out: np.ndarray
) -> None:
    width = out.shape[1]
    for task in prange(tasks):
        first, last = share(task, tasks, len(rows))
        for at in range(first, last):
            _fetch(records, rows[min(at + _AHEAD, last - 1)])
            decay = splat(_decay(records, rows[at], width, clock))
            for column in range(0, width, LANES):
                values = load(records, rows[at] * (width + 2) + column, width - column)
                store(out, at * width + column, width - column, values * decay)


@threaded
def _update(
    tasks: int,
    records: np.ndarray,
    rows: np.ndarray,
    clock: float,
    values: np.ndarray,
    gradient: np.ndarray,
    rate: float,
) -> None:
    width = values.shape[1]
    for task in prange(tasks):
        first, last = share(task, tasks, len(rows))
        for at in range(first, last):
            _fetch(records, rows[min(at + _AHEAD, last - 1)])
            row, squares = rows[at], splat(0.0)
            for column in range(0, width, LANES):
                slope = load(gradient, at * width + column, width - column)
                squares = squares + slope * slope
            summed = records[row, width] + total(squares) / float32(width)
            records[row, width], records[row, width + 1] = summed, clock
            step = splat(float32(rate) / np.sqrt(summed))
            for column in range(0, width, LANES):
                left, source = width - column, at * width + column
                moved = load(values, source, left) - step * load(gradient, source, left)
                store(records, row * (width + 2) + column, left, moved)


@threaded
def _settle(tasks: int, records: np.ndarray, clock: float) -> None:
    width = records.shape[1] - 2
    for task in prange(tasks):
        first, last = share(task, tasks, len(records))
        for row in range(first, last):
            decay = _decay(records, row, width, clock)
            for column in range(width):
                records[row, column] *= decay
            records[row, width + 1] = 0


def _decayed(records: Tensor, clock: float) -> Tensor:
    return records[:, :-2] * ((records[:, -1:] - clock) * records[:, -2:-1].rsqrt()).exp()


def gather(records: Tensor, rows: Tensor, clock: float) -> Tensor:
    """The weights of `rows` as they stand at `clock`. Nothing is written."""
    if not use_kernels(records):
        return _decayed(records[rows], clock)
    out = torch.empty(len(rows), records.shape[1] - 2)
    _gather(records.numpy(), array(rows), clock, out.numpy())
    return out


def update(
    records: Tensor, rows: Tensor, clock: float, values: Tensor, gradient: Tensor, rate: float
) -> None:
    """Step distinct `rows` from the `values` gathered at `clock`, against their summed gradient."""
    if use_kernels(records):
        _update(records.numpy(), array(rows), clock, array(values), array(gradient), rate)
        return
    summed = records[rows, -2:-1] + gradient.square().mean(1, keepdim=True)
    moved = values.detach() - rate * summed.rsqrt() * gradient
    records[rows] = torch.cat([moved, summed, torch.full_like(summed, clock)], 1)


def settle(records: Tensor, clock: float) -> None:
    """Bring every row up to `clock`, and count from zero again."""
    if use_kernels(records):
        _settle(records.numpy(), clock)
        return
    records[:, :-2] = _decayed(records, clock)
    records[:, -1] = 0
