"""The linear and pairwise terms of a factorisation machine, straight from distinct rows.

`matrix` is `[rows, width]`: `dim` floats of embedding, then the linear weight if `width > dim`.
`index` is int32 `[fields, batch]`. Field `f` reads only the rows of its owner `o = owners[f]`,
which are `starts[o]:starts[o + 1]`.
"""

from typing import Any

import numpy as np
import torch
from numba import float32, int64, prange, uint64
from torch import Tensor

from leanrec.kernels.jit import aligned, inline, serial, share, threaded
from leanrec.kernels.simd import LANES, add, add_pair, load, splat, store, total
from leanrec.kernels.tensors import array, use_kernels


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
    width, floats, rows = matrix.shape[1], matrix.ravel(), index.ravel()
    count, linear, squares = terms.shape[1], terms[0], terms[1]
    for at in range(0, len(fields), 4):
        p, q = _start(index, fields, at, first), _start(index, fields, at + 1, first)
        r, s = _start(index, fields, at + 2, first), _start(index, fields, at + 3, first)
        second, third, fourth = at + 1 < len(fields), at + 2 < len(fields), at + 3 < len(fields)
        for part in range(max(len(sums), 1)):
            column, left, weighted = part * LANES, dim - part * LANES, width > dim and part == 0
            for one in range(count):
                i, j = rows[uint64(p + one)] * width, rows[uint64(q + one)] * width
                k, m = rows[uint64(r + one)] * width, rows[uint64(s + one)] * width
                if len(sums):
                    a, b = load(floats, i + column, left), load(floats, j + column, left * second)
                    c = load(floats, k + column, left * third)
                    d = load(floats, m + column, left * fourth)
                    add(sums, (part * count + one) * LANES, LANES, (a + b) + (c + d))
                    squares[one] += total((a * a + b * b) + (c * c + d * d))
                if weighted:
                    u = floats[uint64(i + dim)] + floats[uint64(j + dim)] * float32(second)
                    v = floats[uint64(k + dim)] * float32(third)
                    linear[one] += u + (v + floats[uint64(m + dim)] * float32(fourth))


@serial
def empty_sums(groups: int, count: int, dim: int) -> np.ndarray:
    """`[groups, parts, count, LANES]`: room for the examples' summed vectors, in whole parts."""
    parts = -(-dim // LANES)
    return aligned(groups * parts * count * LANES).reshape(groups, parts, count, LANES)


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
def owner_slopes(
    values: np.ndarray,
    index: np.ndarray,
    fields: np.ndarray,
    first: int,
    dim: int,
    sums: np.ndarray,
    slopes: np.ndarray,
    out: np.ndarray,
) -> None:
    """The slope of `values`, the matrix's rows from `first` on, which only `fields` read.

    `slopes` is `[batch, 2]`, for the two terms. A vector's slope is `sum(d * sums) - sum(d) *
    vector` over the examples that read it, or zero if `sums` has no parts.
    """
    (count, width), batch, floats = values.shape, len(slopes), out.ravel()
    pulls, totals = aligned(count * LANES * (len(sums) > 0)), np.zeros((count, 2), np.float32)
    if dim and not len(sums):
        floats.fill(0)
    for part in range(max(len(sums), 1)):
        pulls.fill(0)
        for field in fields:
            rows = index[field]
            for one in range(batch):
                row = rows[one] - first
                if part == 0:
                    add_pair(slopes, one * 2, totals, row * 2)
                if len(sums):
                    pull = splat(slopes[one, 1]) * load(sums, (part * batch + one) * LANES, LANES)
                    add(pulls, row * LANES, LANES, pull)
        for row in range(count if len(sums) else 0):
            at, left = row * width + part * LANES, dim - part * LANES
            itself = splat(totals[row, 1]) * load(values, at, left)
            store(out, at, left, load(pulls, row * LANES, LANES) - itself)
    for row in range(count if width > dim else 0):
        floats[uint64(row * width + dim)] = totals[row, 0]


@serial
def fields_of(owners: np.ndarray, owner: int) -> np.ndarray:
    """The places of `owner` in `owners`."""
    fields, count = np.empty(len(owners), np.int64), 0
    for field in range(len(owners)):
        fields[count] = field
        count += owners[field] == owner
    return fields[:count]


@serial
def add_owners(
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    group: int,
    dim: int,
    sums: np.ndarray,
    terms: np.ndarray,
) -> None:
    """One group's part of `sums` and `terms`. Owners are dealt to the groups in turn.

    Each kernel of a step deals them to the threads in this way, so a row stays in one core's cache.
    """
    sums[group].fill(0)
    terms[group].fill(0)
    fields = fields_of(owners % len(terms), group)
    add_fields(matrix, index, fields, 0, dim, sums[group], terms[group])


@serial
def join_groups(sums: np.ndarray, terms: np.ndarray, first: int, last: int) -> None:
    """Add the other groups into the first, for a range of the examples, and `finish` them."""
    groups, parts, count, _ = sums.shape
    for group in range(1, groups):
        for part in range(parts):
            for one in range(part * count + first, part * count + last):
                add(
                    sums,
                    one * LANES,
                    LANES,
                    load(sums, (group * parts * count + one) * LANES, LANES),
                )
        for term in range(2):
            for one in range(uint64(first), uint64(last)):
                terms[0, term, one] += terms[group, term, one]
    finish(sums[0], first, last, terms[0])


@threaded
def _forward(
    tasks: int, matrix: np.ndarray, index: np.ndarray, owners: np.ndarray, dim: int
) -> tuple[np.ndarray, np.ndarray]:
    groups, batch = min(tasks, len(index)), index.shape[1]
    sums, terms = empty_sums(groups, batch, dim), np.empty((groups, 2, batch), np.float32)
    for group in prange(groups):
        add_owners(matrix, index, owners, int64(group), dim, sums, terms)
    for task in prange(tasks):
        first, last = share(task, tasks, batch)
        join_groups(sums, terms, first, last)
    return sums[0], terms[0]


@threaded
def _backward(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    dim: int,
    sums: np.ndarray,
    slopes: np.ndarray,
    out: np.ndarray,
) -> None:
    for task in prange(tasks):
        for owner in range(int64(task), len(starts) - 1, tasks):
            first, last, fields = starts[owner], starts[owner + 1], fields_of(owners, owner)
            owner_slopes(
                matrix[first:last], index, fields, first, dim, sums, slopes, out[first:last]
            )


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, owners: np.ndarray, starts: np.ndarray, dim: int
    ) -> tuple[Tensor, Tensor]:
        values, rows = array(matrix), array(index)
        sums, terms = _forward(values, rows, owners, dim)
        ctx.inputs = values, rows, owners, starts, dim, sums
        return torch.from_numpy(terms[0]), torch.from_numpy(terms[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = torch.empty(ctx.inputs[0].shape)
        _backward(*ctx.inputs, torch.stack(gradients, 1).numpy(), out.numpy())
        return out, None, None, None, None


def sums_plain(matrix: Tensor, index: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`sums` in PyTorch alone."""
    rows = torch.nn.functional.embedding(index, matrix)
    vectors = rows[..., :dim]
    pairwise = 0.5 * (vectors.sum(0).square() - vectors.square().sum(0)).sum(1)
    return rows[..., dim:].sum((0, 2)), pairwise


def sums(
    matrix: Tensor, index: Tensor, owners: np.ndarray, starts: np.ndarray, dim: int
) -> tuple[Tensor, Tensor]:
    """Per example: the sum of the linear weights, and of the dot products of all field pairs."""
    if not use_kernels(matrix):
        return sums_plain(matrix, index, dim)
    return _Sums.apply(matrix, index, owners, starts, dim)
