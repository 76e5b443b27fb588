"""The linear and pairwise terms of a factorisation machine, straight from distinct rows.

`matrix` is `[rows, width]`: `dim` floats of embedding, then the linear weight if `width > dim`.
`index` is int32 `[fields, batch]`. Fields with the same `owner` may share rows; others never do.
"""

from typing import Any

import numpy as np
import torch
from numba import float32, int64, prange, uint64
from torch import Tensor

from leanrec.kernels.jit import share, threaded
from leanrec.kernels.simd import LANES, load, prefetch, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_BLOCK = 64


@threaded
def _forward(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    sums: np.ndarray,
    linear: np.ndarray,
    pairwise: np.ndarray,
) -> None:
    (fields, batch), width, dim = index.shape, matrix.shape[1], sums.shape[1]
    floats = matrix.reshape(-1)
    for task in prange(tasks):
        first, last = share(task, tasks, batch)
        # Turned a block at a time: read in place, the fields would fight over one cache set.
        places = np.empty((_BLOCK, fields), np.int64)
        for block in range(first, last, _BLOCK):
            size = min(_BLOCK, last - block)
            for field in range(fields):
                source = index[field, block:]
                for at in range(size):
                    places[at, field] = source[at] * width
            for at in range(size):
                example, pairs = block + at, splat(0.0)
                for field in range(fields):
                    ahead = places[min(at + 2, size - 1), field]
                    prefetch(matrix, ahead)
                    prefetch(matrix, ahead + width - 1)
                for column in range(0, dim, LANES):
                    summed = squared = splat(0.0)
                    for field in range(fields):
                        row = load(matrix, places[at, field] + column, dim - column)
                        summed, squared = summed + row, squared + row * row
                    store(sums, example * dim + column, dim - column, summed)
                    pairs = pairs + summed * summed - squared
                pairwise[example] = float32(0.5) * total(pairs)
                weight = float32(0)
                if width > dim:
                    for field in range(fields):
                        weight += floats[uint64(places[at, field] + dim)]
                linear[example] = weight


@threaded
def _backward(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    sums: np.ndarray,
    d_linear: np.ndarray,
    d_pairwise: np.ndarray,
    out: np.ndarray,
) -> None:
    (fields, batch), width, dim = index.shape, matrix.shape[1], sums.shape[1]
    floats = out.reshape(-1)
    for task in prange(tasks):
        for field in range(fields):
            if owners[field] % tasks != int64(task):
                continue
            rows = index[field]
            for column in range(0, dim, LANES):
                left = dim - column
                for example in range(batch):
                    at = rows[example] * width + column
                    others = load(sums, example * dim + column, left) - load(matrix, at, left)
                    store(out, at, left, load(out, at, left) + splat(d_pairwise[example]) * others)
            if width > dim:
                for example in range(batch):
                    floats[uint64(rows[example] * width + dim)] += d_linear[example]


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, owners: np.ndarray, dim: int
    ) -> tuple[Tensor, Tensor]:
        batch, values, rows = index.shape[1], array(matrix), array(index)
        sums = np.empty((batch, dim), np.float32)
        linear, pairwise = np.empty(batch, np.float32), np.empty(batch, np.float32)
        _forward(values, rows, sums, linear, pairwise)
        ctx.inputs = values, rows, owners, sums
        return torch.from_numpy(linear), torch.from_numpy(pairwise)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = torch.zeros(ctx.inputs[0].shape)
        _backward(*ctx.inputs, *map(array, gradients), out.numpy())
        return out, None, None, None


def sums_plain(matrix: Tensor, index: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`sums` in PyTorch alone."""
    rows = torch.nn.functional.embedding(index, matrix)
    vectors = rows[..., :dim]
    pairwise = 0.5 * (vectors.sum(0).square() - vectors.square().sum(0)).sum(1)
    return rows[..., dim:].sum((0, 2)), pairwise


def sums(matrix: Tensor, index: Tensor, owners: np.ndarray, dim: int) -> tuple[Tensor, Tensor]:
    """Per example: the sum of the linear weights, and of the dot products of all field pairs."""
    if not use_kernels(matrix):
        return sums_plain(matrix, index, dim)
    return _Sums.apply(matrix, index, owners, dim)
