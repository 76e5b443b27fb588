"""The linear and pairwise terms of a factorisation machine, straight from distinct rows.

The dot products of all pairs of vectors add up to half of `|sum|^2 - sum of |vector|^2`, so one
pass over the fields gives both terms, and no `[batch, fields, dim]` array is built.

`matrix` is `[rows, width]`: `dim` floats of embedding, then the linear weight if `width > dim`.
`index` is int32 `[fields, batch]`. Field `f` reads only the rows of its vocabulary `v = vocabs[f]`,
which are `starts[v]:starts[v + 1]`.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int64, uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import inline, phased, serial, share, thread_count
from leanrec.kernels.compiler.scratch import flat
from leanrec.kernels.compiler.simd import LANES, add, load, splat, total
from leanrec.kernels.compiler.workspace import Workspace


class FieldRows(NamedTuple):
    """A batch's fields as rows of a matrix. `rows` is their `index`."""

    matrix: np.ndarray
    rows: np.ndarray
    vocabs: np.ndarray
    starts: np.ndarray


class Summary(NamedTuple):
    """A batch's fields, and what they add up to."""

    fields: FieldRows
    sums: np.ndarray
    """`[parts, batch, LANES]`: each example's summed vector, in whole parts."""
    terms: np.ndarray
    """`[2, batch]`: the linear and the pairwise term."""


@inline
def _start(index: np.ndarray, fields: np.ndarray, at: int, first: int) -> int:
    """Where a field's examples from `first` are in the flat `index`. The last one stands in."""
    return fields[min(at, len(fields) - 1)] * index.shape[1] + first


@serial
def add_fields(
    matrix: np.ndarray,
    index: np.ndarray,
    fields: np.ndarray,
    first: int,
    dim: int,
    sums: np.ndarray,
    terms: np.ndarray,
) -> None:
    """For the examples from `first`, add up `fields`' vectors, linear weights and squares.

    Those go to `sums`, `terms[0]` and `terms[1]`. With no parts in `sums`, only the weights are
    added. Four fields go together, so that a sum is fetched a quarter as often.
    """
    width = matrix.shape[1]
    floats = flat(matrix)
    rows = flat(index)
    count = terms.shape[1]
    linear = terms[0]
    squares = terms[1]
    for at in range(0, len(fields), 4):
        p = _start(index, fields, at, first)
        q = _start(index, fields, at + 1, first)
        r = _start(index, fields, at + 2, first)
        s = _start(index, fields, at + 3, first)
        # A field past the end is multiplied by its flag, which keeps branches out of the loop.
        second = at + 1 < len(fields)
        third = at + 2 < len(fields)
        fourth = at + 3 < len(fields)
        for part in range(max(len(sums), 1)):
            column = part * LANES
            left = dim - part * LANES
            weighted = width > dim and part == 0
            for one in range(count):
                i = rows[uint64(p + one)] * width
                j = rows[uint64(q + one)] * width
                k = rows[uint64(r + one)] * width
                m = rows[uint64(s + one)] * width
                if len(sums):
                    a = load(floats, i + column, left)
                    b = load(floats, j + column, left * second)
                    c = load(floats, k + column, left * third)
                    d = load(floats, m + column, left * fourth)
                    add(sums, (part * count + one) * LANES, LANES, (a + b) + (c + d))
                    squares[one] += total((a * a + b * b) + (c * c + d * d))
                if weighted:
                    u = floats[uint64(i + dim)] + floats[uint64(j + dim)] * float32(second)
                    v = floats[uint64(k + dim)] * float32(third)
                    linear[one] += u + (v + floats[uint64(m + dim)] * float32(fourth))


@inline
def finish(sums: np.ndarray, first: int, last: int, terms: np.ndarray) -> None:
    """Turn `terms[1]` from the vectors' summed squares into the pairwise term."""
    for one in range(uint64(first), uint64(last)):
        squared = splat(0.0)
        for part in range(len(sums)):
            summed = load(sums, (part * sums.shape[1] + int64(one)) * LANES, LANES)
            squared = squared + summed * summed
        terms[1, one] = float32(0.5) * (total(squared) - terms[1, one])


@serial
def add_vocabs(
    group: int, groups: int, fields: FieldRows, dim: int, sums: np.ndarray, terms: np.ndarray
) -> None:
    """One group's part of `sums` and `terms`. Vocabularies are dealt to the groups in turn.

    Each kernel of a step deals them to the threads in this way, so a row stays in one core's cache.
    """
    sums[group].fill(0)
    terms[group].fill(0)
    own = np.empty(len(fields.vocabs), np.int64)
    count = 0
    for field, vocab in enumerate(fields.vocabs):
        if vocab % groups == group:
            own[count] = field
            count += 1
    add_fields(fields.matrix, fields.rows, own[:count], 0, dim, sums[group], terms[group])


@serial
def join_groups(task: int, tasks: int, sums: np.ndarray, terms: np.ndarray) -> None:
    """Add the other groups into the first, for a thread's examples, and `finish` them."""
    groups, parts, count, _ = sums.shape
    first, last = share(task, tasks, count)
    for group in range(1, groups):
        for part in range(parts):
            for one in range(part * count + first, part * count + last):
                other = load(sums, (group * parts * count + one) * LANES, LANES)
                add(sums, one * LANES, LANES, other)
        for term in range(2):
            for one in range(uint64(first), uint64(last)):
                terms[0, term, one] += terms[group, term, one]
    finish(sums[0], first, last, terms[0])


@phased
def add_up(tasks: int, fields: FieldRows, dim: int, sums: np.ndarray, terms: np.ndarray) -> None:
    """The forward kernel, into the first group of `sum_buffers`'s arrays."""
    fork(add_vocabs, len(terms), (fields, dim, sums, terms))
    fork(join_groups, tasks, (sums, terms))


def sum_buffers(
    workspace: Workspace, vocabs: int, batch: int, dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """`sums` and `terms` for each group: one for each thread that has a vocabulary."""
    groups = min(thread_count(), vocabs)
    sums = workspace("sums", (groups, -(-dim // LANES), batch, LANES))
    return sums, workspace("terms", (groups, 2, batch))
