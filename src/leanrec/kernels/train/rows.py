"""Reading and updating a few rows of a large table: row-wise Adagrad with lazy L2 decay.

`records` is `[rows, width + 2]`, so that one trip to memory fetches a row's weights, its sum of
mean squared gradients, and the clock when it was last written. The clock adds up
`learning rate * L2` over the steps. A row that waited is multiplied by
`exp(-(clock - then) / sqrt(sum))`, as if it had decayed at every step.
"""

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.simd import (
    LANES,
    add,
    exp,
    in_vectors,
    load,
    prefetch,
    splat,
    sqrt,
    store,
    total,
)

_AHEAD = 2 * LANES
_TURN = 1024  # rows. Threads take turns, because a large vocabulary's rows miss the cache more.


@inline
def fetch(records: np.ndarray, rows: np.ndarray, first: int, last: int) -> None:
    """Start fetching the records of `rows[first:last]`, to the end of their last vector."""
    size = records.shape[1]
    reach = max(size, -(-in_vectors(size - 2) // LANES) * LANES)
    for column in range(0, reach + LANES - 1, LANES):
        for at in range(uint64(first), uint64(min(last, len(rows)))):
            prefetch(records, rows[at] * size + min(column, reach - 1))


@serial
def gather_rows(records: np.ndarray, rows: np.ndarray, clock: float, out: np.ndarray) -> None:
    """The weights of `rows` as they stand at `clock`. `out` may be wider than they are."""
    _, size = records.shape
    stride = out.shape[1]
    source = records.ravel()
    target = out.ravel()
    width = size - 2
    state = np.ones((2, LANES), np.float32)
    whole = in_vectors(width)
    fetch(records, rows, 0, _AHEAD)
    for block in range(0, len(rows), LANES):
        fetch(records, rows, block + _AHEAD, block + _AHEAD + LANES)
        count = min(LANES, len(rows) - block)
        for lane in range(count):
            at = uint64(rows[uint64(block + lane)] * size + width)
            state[0, lane] = source[at]
            state[1, lane] = source[at + uint64(1)]
        waited = load(state, LANES, LANES) - splat(clock)
        store(state, 0, LANES, exp(waited / sqrt(load(state, 0, LANES))))
        for column in range(0, whole, LANES):
            for lane in range(count):
                row = load(source, rows[uint64(block + lane)] * size + column, whole - column)
                to = (block + lane) * stride + column
                store(target, to, whole - column, row * splat(state[0, lane]))
        if whole < width:
            for lane in range(count):
                weight = source[uint64(rows[uint64(block + lane)] * size + whole)]
                target[uint64((block + lane) * stride + whole)] = weight * state[0, lane]


@serial
def update_rows(
    records: np.ndarray,
    rows: np.ndarray,
    clock: float,
    values: np.ndarray,
    gradient: np.ndarray,
    rate: float,
) -> None:
    """Step distinct `rows` from the `values` gathered at `clock`, against their `gradient`."""
    _, size = records.shape
    target = records.ravel()
    old = values.ravel()
    grads = gradient.ravel()
    width = size - 2
    steps = np.ones(LANES, np.float32)
    whole = in_vectors(width)
    mean = float32(1 / width)
    fetch(records, rows, 0, _AHEAD)
    for block in range(0, len(rows), LANES):
        fetch(records, rows, block + _AHEAD, block + _AHEAD + LANES)
        count = min(LANES, len(rows) - block)
        for lane in range(count):
            lone = grads[uint64((block + lane + 1) * width - 1)]
            steps[lane] = lone * lone if whole < width else 0
        for column in range(0, whole, LANES):
            for lane in range(count):
                grad = load(grads, (block + lane) * width + column, whole - column)
                steps[lane] += total(grad * grad)
        for lane in range(count):
            at = uint64(rows[uint64(block + lane)] * size + width)
            steps[lane] = target[at] = target[at] + steps[lane] * mean
            target[at + uint64(1)] = clock
        store(steps, 0, LANES, splat(rate) / sqrt(load(steps, 0, LANES)))
        for column in range(0, whole, LANES):
            for lane in range(count):
                at = (block + lane) * width + column
                left = whole - column
                moved = load(old, at, left) - splat(steps[lane]) * load(grads, at, left)
                store(target, rows[uint64(block + lane)] * size + column, left, moved)
        if whole < width:
            for lane in range(count):
                at = uint64((block + lane) * width + whole)
                to = rows[uint64(block + lane)] * size
                target[uint64(to + whole)] = old[at] - steps[lane] * grads[at]


@threaded
def gather_into(
    task: int, tasks: int, records: np.ndarray, rows: np.ndarray, clock: float, out: np.ndarray
) -> None:
    """`gather_rows` on all threads."""
    for first in range(task * _TURN, len(rows), tasks * _TURN):
        gather_rows(records, rows[first : first + _TURN], clock, out[first : first + _TURN])


@threaded
def update_records(
    task: int,
    tasks: int,
    records: np.ndarray,
    rows: np.ndarray,
    clock: float,
    values: np.ndarray,
    gradient: np.ndarray,
    rate: float,
) -> None:
    """`update_rows` on all threads."""
    for first in range(task * _TURN, len(rows), tasks * _TURN):
        own = slice(first, first + _TURN)
        update_rows(records, rows[own], clock, values[own], gradient[own], rate)


@threaded
def decay_records(task: int, tasks: int, records: np.ndarray, clock: float) -> None:
    """Bring every row up to `clock`, and count from zero again."""
    start, stop = share(task, tasks, len(records))
    rows = np.arange(_TURN)
    for first in range(start, stop, _TURN):
        own = records[first : min(first + _TURN, stop)]
        gather_rows(own, rows[: len(own)], clock, own)
        own[:, -1] = 0


@threaded
def blend_records(
    task: int, tasks: int, records: np.ndarray, clock: float, mean: np.ndarray, weight: float
) -> None:
    """Move `mean` by `weight` of the way to the rows as they stand at `clock`."""
    width = mean.shape[1]
    start, stop = share(task, tasks, len(records))
    rows = np.arange(_TURN)
    now = np.empty((_TURN, width), np.float32)
    for first in range(start, stop, _TURN):
        count = min(_TURN, stop - first)
        gather_rows(records[first:], rows[:count], clock, now)
        for at in range(0, count * width, LANES):
            left = count * width - at
            to = first * width + at
            change = load(now, at, left) - load(mean, to, left)
            add(mean, to, left, splat(weight) * change)
