"""A table's whole part in a training step, as one kernel on the way in and one on the way back.

They run the kernels of `rows`, `sums` and `grads` one vocabulary at a time, while its rows are in
cache.
"""

from typing import NamedTuple

import numpy as np

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import inline, phased, serial, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, prefetch, splat, store
from leanrec.kernels.forward.sums import FieldRows, add_vocabs, join_groups
from leanrec.kernels.train.basis import Basis, add_basis, basis_grads, has_basis
from leanrec.kernels.train.grads import GradParts, field_uses, vocab_grads
from leanrec.kernels.train.rows import fetch, gather_rows, update_rows
from leanrec.kernels.train.shrink import shrink_rows

_AHEAD = 16


class Table(NamedTuple):
    """A table's records and clock, as in `rows`, and an array for the batch's weights."""

    records: np.ndarray
    clock: float
    weights: np.ndarray


class Lookup(NamedTuple):
    """A vector is `gains[vocabulary] * mask[row] * shrink(old[row] + scale[row] * table[row])`.

    An empty array is left out of that, and so is `shrink` if there are no `shrink_grads`. Its
    thresholds are a second table, `s`. A row has two scales: the second is for its last float.
    The `basis` takes its turn just before the gains.
    """

    old: np.ndarray
    scale: np.ndarray
    offset: float
    shrink_grads: np.ndarray
    mask: np.ndarray
    gains: np.ndarray
    basis: Basis


class TableRead(NamedTuple):
    """What a batch reads. Vocabulary `v` has the distinct `rows[starts[v]:starts[v + 1]]`."""

    table: Table
    s: Table
    how: Lookup
    rows: np.ndarray
    starts: np.ndarray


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
        summed = splat(0.0)
        rest = width - column
        for at in range(column, count * width, width):
            summed = summed + load(left, at, rest) * load(right, at, rest)
        store(out, column, rest, summed)


@serial
def _look_up(read: TableRead, vocab: int, matrix: np.ndarray) -> None:
    table, s, how, _, starts = read
    own = slice(starts[vocab], starts[vocab + 1])
    rows = read.rows[own]
    out = matrix[own]
    values = table.weights[own]
    gather_rows(table.records, rows, table.clock, values)
    if len(how.old):
        _anchor(values, rows, how.old, how.scale, out)
        values = out
    if len(how.shrink_grads):
        gather_rows(s.records, rows, s.clock, s.weights[own])
        shrink_rows(values, s.weights[own], how.offset, out, how.shrink_grads[own])
        values = out
    if len(how.mask):
        _mask(values, rows, how.mask, out)
        values = out
    if has_basis(how.basis, vocab):
        add_basis(how.basis, vocab, rows, values, out)
        values = out
    if len(how.gains):
        _gain(values, how.gains[vocab], out)


@serial
def _learn(read: TableRead, vocab: int, grads: np.ndarray, rate: float, s_rate: float) -> None:
    """`_look_up` backwards, from the vectors' `grads`."""
    table, s, how, _, starts = read
    own = slice(starts[vocab], starts[vocab + 1])
    rows = read.rows[own]
    if len(how.gains):
        _gain(grads, how.gains[vocab], grads)
    if has_basis(how.basis, vocab):
        basis_grads(how.basis, vocab, rows, grads)
    if len(how.mask):
        _mask(grads, rows, how.mask, grads)
    if len(how.shrink_grads):
        found = how.shrink_grads[own]
        for at in range(0, found.size, LANES):
            left = found.size - at
            store(found, at, left, load(found, at, left) * load(grads, at, left))
        update_rows(s.records, rows, s.clock, s.weights[own], found, s_rate)
    if len(how.old):
        for at in range(len(rows)):
            for column in range(grads.shape[1] - 1):
                grads[at, column] *= how.scale[rows[at], 0]
            grads[at, -1] *= how.scale[rows[at], 1]
    update_rows(table.records, rows, table.clock, table.weights[own], grads, rate)


@serial
def _read_group(
    group: int,
    groups: int,
    read: TableRead,
    fields: FieldRows,
    dim: int,
    sums: np.ndarray,
    terms: np.ndarray,
) -> None:
    for vocab in range(group, len(read.starts) - 1, groups):
        _look_up(read, vocab, fields.matrix)
    if len(terms):
        add_vocabs(group, groups, fields, dim, sums, terms)


@phased
def read_table(
    tasks: int, read: TableRead, fields: FieldRows, dim: int, sums: np.ndarray, terms: np.ndarray
) -> None:
    """Fill in the fields' matrix, which may be the table's `weights`, and then add it up.

    The `sums` and `terms` are all of `sum_buffers`'s, or are empty if lists are still to be pooled.
    """
    fork(_read_group, len(terms) or tasks, (read, fields, dim, sums, terms))
    if len(terms):
        fork(join_groups, tasks, (sums, terms))


@threaded
def update_table(
    task: int,
    tasks: int,
    read: TableRead,
    fields: FieldRows,
    given: GradParts,
    items_grad: np.ndarray,
    rate: float,
    s_rate: float,
    gains_grad: np.ndarray,
) -> None:
    """Step the rows that were read, and write the gradient of the gains' logarithms.

    `items_grad` is their gradient as the items of lists, and may be empty.
    """
    starts = read.starts
    width = fields.matrix.shape[1]
    longest = 0
    for vocab in range(len(starts) - 1):
        longest = max(longest, starts[vocab + 1] - starts[vocab])
    uses = field_uses(fields, given)
    scratch = np.empty((longest, width), np.float32)
    for vocab in range(task, len(starts) - 1, tasks):
        first = starts[vocab]
        last = starts[vocab + 1]
        grads = scratch[: last - first]
        vocab_grads(fields, uses, vocab, given, grads)
        if len(items_grad):
            for at in range(0, grads.size, LANES):
                left = grads.size - at
                add(grads, at, left, load(items_grad, first * width + at, left))
        if len(gains_grad):
            _sum_products(grads, fields.matrix[first:last], gains_grad[vocab])
        _learn(read, vocab, grads, rate, s_rate)
