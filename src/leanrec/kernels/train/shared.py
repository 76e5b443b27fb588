"""Training a table whose rows many IDs share, with no copy of the batch's rows.

Line `n` of the result is the sum of the rows `picks[n]`, times `weights[n]`. Going back, the picks
are regrouped by row, so each row pools the gradients of its lines and takes one step. A hash deals
the rows to the threads, so a row's gradient is summed in one order, and needs no lock.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64, uint32, uint64

from leanrec.kernels.compiler.jit import inline, serial, threaded
from leanrec.kernels.compiler.simd import LANES, load, splat, store
from leanrec.kernels.forward.bags import dot_rows, pool_rows
from leanrec.kernels.ids.distinct import number_distinct
from leanrec.kernels.train.rows import fetch, gather_rows, update_rows

_BLOCK = 256  # rows, whose weights and gradients stay in the nearest cache
_TURN = 1024  # lines
_NEIGHBOURS = 4  # bits. Threads that wrote neighbouring rows would share their cache lines.


class Picked(NamedTuple):
    """A table's `records` and `clock`, as in `rows`, and what is read of it."""

    records: np.ndarray
    clock: float
    picks: np.ndarray
    weights: np.ndarray
    """Flat, or empty if all are 1."""


@inline
def _weight(weights: np.ndarray, at: int) -> float:
    return weights[uint64(at)] if len(weights) else float32(1)


@inline
def _add_lines(rows: np.ndarray, each: int, weights: np.ndarray, out: np.ndarray) -> None:
    count, width = out.shape
    for column in range(0, width, LANES):
        left = width - column
        for line in range(count):
            summed = splat(0.0)
            at = line * each
            while at < (line + 1) * each:
                row = load(rows, at * width + column, left)
                summed = summed + splat(_weight(weights, at)) * row
                at += 1
            store(out, line * width + column, left, summed)


@serial
def _read_some(
    records: np.ndarray, clock: float, picks: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    each = len(picks) // len(out)
    if each == 1 and not len(weights):
        gather_rows(records, picks, clock, out)
        return
    lines = max(_BLOCK // each, 1)
    rows = np.empty((lines * each, out.shape[1]), np.float32)
    if len(weights):  # a row that counts for nothing is not worth a trip to memory
        picks = picks * (weights != 0)
    for first in range(0, len(out), lines):
        own = slice(first * each, (first + lines) * each)
        gather_rows(records, picks[own], clock, rows)
        fetch(records, picks, own.stop, own.stop + 2 * LANES)
        _add_lines(rows, each, weights[own], out[first : first + lines])


@threaded
def read(task: int, tasks: int, given: Picked, out: np.ndarray) -> None:
    """Fill `out` with the lines."""
    records, clock, picks, weights = given
    each = picks.shape[1]
    flat = picks.reshape(-1)
    for first in range(task * _TURN, len(out), tasks * _TURN):
        own = slice(first * each, (first + _TURN) * each)
        _read_some(records, clock, flat[own], weights[own], out[first : first + _TURN])


@serial
def _by_row(
    picks: np.ndarray, weights: np.ndarray, task: int, tasks: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A thread's distinct rows, and the places in `picks` of each, as a list and its offsets.

    A place whose weight is 0 is left out.
    """
    own = np.empty(len(picks) + 1, np.int32)
    uses = np.empty(len(picks) + 1, np.uint32)
    count = uint64(0)
    for at in range(len(picks)):  # with no branch: a pick that is not counted is overwritten
        own[count] = picks[at]
        uses[count] = at
        thread = uint64(uint32((picks[at] >> _NEIGHBOURS) * 0x9E3779B1)) * uint64(tasks)
        count += uint64((int64(thread >> uint64(32)) == task) & (_weight(weights, at) != 0))
    found = np.empty(int64(count) + 1, np.int32)
    numbers = np.empty(count, np.int32)
    rows = found[: number_distinct(own[:count], -1, found, numbers)].astype(np.int64)
    offsets = np.zeros(len(rows) + 2, np.int64)
    places = own[:count]
    for number in numbers:
        offsets[uint64(number + 2)] += 1
    end = 0
    for at in range(len(offsets)):
        offsets[at] = end = end + offsets[at]
    for use in range(len(numbers)):
        at = uint64(numbers[use] + 1)
        places[uint64(offsets[at])] = uses[use]
        offsets[at] += 1
    return rows, places, offsets


@threaded
def write(
    task: int, tasks: int, given: Picked, grads: np.ndarray, rate: float, parts: np.ndarray
) -> None:
    """Step each row once against the result's `grads`. Each row belongs to one thread.

    If `weights` are learned, each thread's part of their gradient goes to its line of `parts`.
    """
    records, clock, picks, weights = given
    weights_grad = parts[task]
    skipping = weights[:0] if len(weights_grad) else weights
    rows, places, offsets = _by_row(picks.ravel(), skipping, task, tasks)
    lines = np.empty_like(places)
    own, dots = np.ones((2, len(places)), np.float32)
    for use in range(len(places)):  # dividing as floats vectorises
        lines[use] = int32((places[use] + 0.5) * (1 / picks.shape[1]))
    if len(weights):
        for use in range(len(places)):
            own[use] = weights[uint64(places[use])]
    scratch = np.empty((2, _BLOCK, grads.shape[1]), np.float32)
    for first in range(0, len(rows), _BLOCK):
        some = rows[first : first + _BLOCK]
        values = scratch[0, : len(some)]
        summed = scratch[1, : len(some)]
        fetch(records, some, 0, 2 * LANES)
        pool_rows(grads, lines, offsets[first:], own, summed)
        gather_rows(records, some, clock, values)
        if len(weights_grad):
            dot_rows(grads, lines, offsets[first:], values, dots)
        update_rows(records, some, clock, values, summed, rate)
    if len(weights_grad):
        for use in range(len(places)):
            weights_grad[uint64(places[use])] = dots[use]
