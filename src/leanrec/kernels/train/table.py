"""A table's whole part in a training step, as one kernel on the way in and one on the way back.

They run the kernels of `rows`, `sums` and `slopes` one vocabulary at a time, while its rows are in
cache.
"""

from typing import NamedTuple

import numpy as np

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import inline, phased, serial, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, prefetch, splat, store
from leanrec.kernels.forward.sums import Summary, add_owners, join_groups
from leanrec.kernels.train.grads import Sources, owner_slopes
from leanrec.kernels.train.rows import fetch, gather_rows, update_rows
from leanrec.kernels.train.shrink import shrink_some

_AHEAD = 16


class Table(NamedTuple):
    """A table's records and clock, as in `rows`, and room for the weights of the batch's rows."""

    records: np.ndarray
    clock: float
    weights: np.ndarray


class Lookup(NamedTuple):
    """A vector is `gains[vocabulary] * mask[row] * shrink(old[row] + scale[row] * table[row])`.

    An empty array is left out of that, and so is `shrink` if there are no `shrink_slopes`. Its
    thresholds are a second table, `s`. A row has two scales: the second is for its last float.
    """

    old: np.ndarray
    scale: np.ndarray
    offset: float
    shrink_slopes: np.ndarray
    mask: np.ndarray
    gains: np.ndarray


@inline
def _anchor(
    weights: np.ndarray, rows: np.ndarray, old: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    width = out.shape[1]
    for at in range(len(rows)):
        fetch(old, rows, at + _AHEAD, at + _AHEAD + 1)
        for column in range(0, width, LANES):
            left = width - column
            change = splat(scale[rows[at], 0]) * load(weights, at * width + column, left)
            before = load(old, rows[at] * width + column, left)
            store(out, at * width + column, left, before + change)
        out[at, width - 1] = old[rows[at], width - 1] + scale[rows[at], 1] * weights[at, width - 1]


@inline
def _mask(values: np.ndarray, rows: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for at in range(len(rows)):
        prefetch(mask, rows[min(at + 2 * _AHEAD, len(rows) - 1)] * width)
        for column in range(0, width, LANES):
            left = width - column
            kept = load(mask, rows[at] * width + column, left)
            store(out, at * width + column, left, load(values, at * width + column, left) * kept)


@inline
def _gain(values: np.ndarray, gains: np.ndarray, out: np.ndarray) -> None:
    count, width = out.shape
    for column in range(0, width, LANES):
        left = width - column
        gain = load(gains, column, left)
        for at in range(column, count * width, width):
            store(out, at, left, load(values, at, left) * gain)


@inline
def _sum_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    count, width = left.shape
    for column in range(0, width, LANES):
        summed, rest = splat(0.0), width - column
        for at in range(column, count * width, width):
            summed = summed + load(left, at, rest) * load(right, at, rest)
        store(out, column, rest, summed)


@serial
def _look_up(
    table: Table, s: Table, how: Lookup, owner: int, own: slice, rows: np.ndarray, out: np.ndarray
) -> None:
    values = table.weights[own]
    gather_rows(table.records, rows, table.clock, values)
    if len(how.old):
        _anchor(values, rows, how.old, how.scale, out)
        values = out
    if len(how.shrink_slopes):
        gather_rows(s.records, rows, s.clock, s.weights[own])
        shrink_some(values, s.weights[own], how.offset, out, how.shrink_slopes[own])
        values = out
    if len(how.mask):
        _mask(values, rows, how.mask, out)
        values = out
    if len(how.gains):
        _gain(values, how.gains[owner], out)


@serial
def _learn(
    table: Table,
    s: Table,
    how: Lookup,
    owner: int,
    own: slice,
    rows: np.ndarray,
    slopes: np.ndarray,
    rates: tuple[float, float],
) -> None:
    """`_look_up` backwards, from the vectors' `slopes`."""
    if len(how.gains):
        _gain(slopes, how.gains[owner], slopes)
    if len(how.mask):
        _mask(slopes, rows, how.mask, slopes)
    if len(how.shrink_slopes):
        found = how.shrink_slopes[own]
        for at in range(0, found.size, LANES):
            left = found.size - at
            store(found, at, left, load(found, at, left) * load(slopes, at, left))
        update_rows(s.records, rows, s.clock, s.weights[own], found, rates[1])
    for at in range(len(rows) if len(how.old) else 0):
        for column in range(slopes.shape[1] - 1):
            slopes[at, column] *= how.scale[rows[at], 0]
        slopes[at, -1] *= how.scale[rows[at], 1]
    update_rows(table.records, rows, table.clock, table.weights[own], slopes, rates[0])


@serial
def _read_some(group: int, groups: int, looked_up: tuple, batch: Summary, dim: int) -> None:
    (table, s, how, rows, starts), (matrix, index, owners, _, sums, terms) = looked_up, batch
    for owner in range(group, len(starts) - 1, groups):
        own = slice(starts[owner], starts[owner + 1])
        _look_up(table, s, how, owner, own, rows[own], matrix[own])
    if len(terms):
        add_owners(group, groups, matrix, index, owners, dim, sums, terms)


@phased
def read(tasks: int, looked_up: tuple, batch: Summary, dim: int) -> None:
    """Fill in the batch's matrix, which may be the table's `weights`, and then add it up.

    `looked_up` is the table, its thresholds, the `Lookup`, the rows, and each vocabulary's first.
    The `sums` and `terms` are all of `sum_room`'s, or are empty if lists are still to be pooled.
    """
    fork(_read_some, len(batch.terms) or tasks, (looked_up, batch, dim))
    fork(join_groups, tasks if len(batch.terms) else 0, (batch.sums, batch.terms))


@threaded
def write(
    task: int,
    tasks: int,
    looked_up: tuple,
    batch: Summary,
    given: Sources,
    d_items: np.ndarray,
    rates: tuple[float, float],
    d_gains: np.ndarray,
) -> None:
    """Step the rows that were read, and write the slope of the gains' logarithms.

    `d_items` is their slope as the items of lists, and may be empty.
    """
    (table, s, how, rows, starts), (matrix, index, owners) = looked_up, batch[:3]
    width, longest = matrix.shape[1], 0
    for owner in range(len(starts) - 1):
        longest = max(longest, starts[owner + 1] - starts[owner])
    room = np.empty((longest, width), np.float32)
    for owner in range(task, len(starts) - 1, tasks):
        first, last = starts[owner], starts[owner + 1]
        own, slopes = slice(first, last), room[: last - first]
        owner_slopes(matrix[own], index, owners, owner, first, given, slopes)
        for at in range(0, slopes.size if len(d_items) else 0, LANES):
            left = slopes.size - at
            add(slopes, at, left, load(d_items, first * width + at, left))
        if len(d_gains):
            _sum_products(slopes, matrix[own], d_gains[owner])
        _learn(table, s, how, owner, own, rows[own], slopes, rates)
