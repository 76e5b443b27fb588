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

from leanrec.kernels.jit import aligned, serial, share, threaded
from leanrec.kernels.simd import LANES, load, prefetch, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_BLOCK = 64


@serial
def some_sums(
    matrix: np.ndarray, index: np.ndarray, first: int, sums: np.ndarray, terms: np.ndarray
) -> None:
    """For the examples from `first`: their summed vectors, and the linear and pairwise `terms`."""
    fields, width, (count, dim) = len(index), matrix.shape[1], sums.shape
    # Turned a block at a time: read in place, the fields would fight over one cache set.
    floats, places = matrix.reshape(-1), np.empty((min(_BLOCK, count), fields), np.int64)
    weights = np.empty(len(places), np.float32)
    for block in range(0, count, _BLOCK):
        size = min(_BLOCK, count - block)
        weights.fill(0)
        for field in range(fields):
            source = index[field, first + block :]
            for at in range(size):
                places[at, field] = place = source[at] * width
                prefetch(matrix, place)
                weights[at] += floats[uint64(place + width - 1)]
        for at in range(size):
            example, pairs = block + at, splat(0.0)
            for column in range(0, dim, LANES):
                summed = squared = splat(0.0)
                for field in range(fields):
                    row = load(matrix, places[at, field] + column, dim - column)
                    summed, squared = summed + row, squared + row * row
                store(sums, example * dim + column, dim - column, summed)
                pairs = pairs + summed * summed - squared
            terms[0, example] = weights[at] if width > dim else 0
            terms[1, example] = float32(0.5) * total(pairs)


@threaded
def _forward(
    tasks: int, matrix: np.ndarray, index: np.ndarray, sums: np.ndarray, terms: np.ndarray
) -> None:
    for task in prange(tasks):
        first, last = share(task, tasks, len(sums))
        some_sums(matrix, index, first, sums[first:last], terms[:, first:last])


@threaded
def _backward(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    sums: np.ndarray,
    d_linear: np.ndarray,
    d_pairwise: np.ndarray,
    out: np.ndarray,
) -> None:
    """A vector's slope is `sum(d * sums) - sum(d) * vector`, over the examples that read it."""
    (fields, batch), width, dim = index.shape, matrix.shape[1], sums.shape[1]
    floats, longest = out.reshape(-1), 0
    for owner in range(len(starts) - 1):
        longest = max(longest, starts[owner + 1] - starts[owner])
    for task in prange(tasks):
        pulls, totals = aligned(longest * LANES), np.empty((longest, 2), np.float32)
        for owner in range(int64(task), len(starts) - 1, tasks):
            first, count = starts[owner], starts[owner + 1] - starts[owner]
            for column in range(0, max(dim, 1), LANES):
                left = dim - column
                totals[:count].fill(0)
                pulls[: count * LANES * (dim > 0)].fill(0)
                for field in range(fields):
                    rows = index[field]
                    for example in range(batch if owners[field] == owner else 0):
                        row, slope = rows[example] - first, d_pairwise[example]
                        totals[uint64(row), 1] += d_linear[example]
                        if dim:
                            totals[uint64(row), 0] += slope
                            pull = splat(slope) * load(sums, example * dim + column, left)
                            store(pulls, row * LANES, LANES, load(pulls, row * LANES, LANES) + pull)
                for row in range(count):
                    at = (first + row) * width
                    if dim:
                        own = splat(totals[row, 0]) * load(matrix, at + column, left)
                        store(out, at + column, left, load(pulls, row * LANES, LANES) - own)
                    if width > dim:
                        floats[uint64(at + dim)] = totals[row, 1]


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, owners: np.ndarray, starts: np.ndarray, dim: int
    ) -> tuple[Tensor, Tensor]:
        batch, values, rows = index.shape[1], array(matrix), array(index)
        sums, terms = torch.empty(batch, dim).numpy(), np.empty((2, batch), np.float32)
        _forward(values, rows, sums, terms)
        ctx.inputs = values, rows, owners, starts, sums
        return torch.from_numpy(terms[0]), torch.from_numpy(terms[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = torch.empty(ctx.inputs[0].shape)
        _backward(*ctx.inputs, *map(array, gradients), out.numpy())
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
