"""Reading and updating a few rows of a large table: row-wise Adagrad with lazy L2 decay.

`records` is `[rows, width + 2]`, so that one trip to memory fetches a row's weights, its sum of
mean squared gradients, and the clock when it was last written. The clock adds up
`learning rate * L2` over the steps. A row that waited is multiplied by
`exp(-(clock - then) / sqrt(sum))`, as if it had decayed at every step.
"""

import numpy as np
import torch
from numba import float32, prange, uint64
from torch import Tensor

from leanrec.kernels.jit import inline, serial, share, threaded
from leanrec.kernels.simd import LANES, exp, load, prefetch, splat, sqrt, store, total
from leanrec.kernels.tensors import array, use_kernels

_AHEAD = 2 * LANES
_TURN = 64 * LANES  # threads take turns, because a large vocabulary's rows miss the cache more


@serial
def _blocks(task: int, tasks: int, count: int) -> np.ndarray:
    """Where each of a thread's blocks of LANES rows starts."""
    starts, found = np.empty(count // LANES + 1, np.int64), 0
    for turn in range(np.int64(task) * _TURN, count, tasks * _TURN):
        for block in range(turn, min(turn + _TURN, count), LANES):
            starts[found], found = block, found + 1
    return starts[:found]


@inline
def _fetch(records: np.ndarray, row: int) -> None:
    size = records.shape[1]
    for column in range(0, size, LANES):
        prefetch(records, row * size + column)
    prefetch(records, row * size + size - 1)


@inline
def _decays(
    records: np.ndarray, rows: np.ndarray, start: int, count: int, clock: float, out: np.ndarray
) -> None:
    """`out[0]`: the decay that `count` rows from `start` are owed, worked out side by side."""
    width = records.shape[1] - 2
    for lane in range(count):
        row = uint64(rows[start + lane])
        out[0, lane], out[1, lane] = records[row, uint64(width)], records[row, uint64(width + 1)]
    waited = load(out, LANES, LANES) - splat(clock)
    store(out, 0, LANES, exp(waited / sqrt(load(out, 0, LANES))))


@inline
def _scale(source: np.ndarray, at: int, target: np.ndarray, to: int, width: int, by: float) -> None:
    whole = width - (width % LANES == 1)  # a lone linear weight is not worth a vector
    for column in range(0, whole, LANES):
        left = whole - column
        store(target, to + column, left, load(source, at + column, left) * splat(by))
    if whole < width:
        target[uint64(to + whole)] = source[uint64(at + whole)] * by


@threaded
def _gather(
    tasks: int, records: np.ndarray, rows: np.ndarray, clock: float, out: np.ndarray
) -> None:
    width, source, target = out.shape[1], records.reshape(-1), out.reshape(-1)
    last = len(rows)
    for task in prange(tasks):
        decays = np.empty((2, LANES), np.float32)
        for block in _blocks(task, tasks, last):
            count = min(LANES, last - block)
            _decays(records, rows, block, count, clock, decays)
            for at in range(block, block + count):
                _fetch(records, rows[min(at + _AHEAD, last - 1)])
                _scale(
                    source, rows[at] * (width + 2), target, at * width, width, decays[0, at - block]
                )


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
    width, target, last = values.shape[1], records.reshape(-1), len(rows)
    for task in prange(tasks):
        steps = np.empty(LANES, np.float32)
        for block in _blocks(task, tasks, last):
            count = min(LANES, last - block)
            for at in range(block, block + count):
                state, squares = uint64(rows[at] * (width + 2) + width), splat(0.0)
                for column in range(0, width, LANES):
                    slope = load(gradient, at * width + column, width - column)
                    squares = squares + slope * slope
                summed = target[state] + total(squares) * float32(1 / width)
                target[state], target[state + uint64(1)], steps[at - block] = summed, clock, summed
            store(steps, 0, LANES, splat(rate) / sqrt(load(steps, 0, LANES)))
            for at in range(block, block + count):
                _fetch(records, rows[min(at + _AHEAD, last - 1)])
                step = splat(steps[at - block])
                for column in range(0, width, LANES):
                    left, source = width - column, at * width + column
                    moved = load(values, source, left) - step * load(gradient, source, left)
                    store(target, rows[at] * (width + 2) + column, left, moved)


@threaded
def _settle(tasks: int, records: np.ndarray, clock: float) -> None:
    width, floats = records.shape[1] - 2, records.reshape(-1)
    for task in prange(tasks):
        first, last = share(task, tasks, len(records))
        decays, rows = np.empty((2, LANES), np.float32), np.empty(LANES, np.int64)
        for block in range(first, last, LANES):
            count = min(LANES, last - block)
            for lane in range(count):
                rows[lane] = block + lane
            _decays(records, rows, 0, count, clock, decays)
            for lane in range(count):
                at = rows[lane] * (width + 2)
                _scale(floats, at, floats, at, width, decays[0, lane])
                floats[at + width + 1] = 0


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
