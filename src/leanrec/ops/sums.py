"""The linear and pairwise terms of a factorisation machine, from distinct rows."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.workspace import Room
from leanrec.kernels.forward import sums as kernels
from leanrec.kernels.train.grads import Sources, matrix_slopes
from leanrec.ops.tensors import array, empty, use_kernels


def summarise(
    matrix: Tensor,
    index: Tensor,
    owners: np.ndarray,
    starts: np.ndarray,
    dim: int,
    pairwise: bool,
    room: Room,
) -> kernels.Summary:
    """The kernel's work, without autograd. The second term is zero unless it is `pairwise`."""
    fields = array(matrix), array(index), owners
    sums, terms = kernels.sum_room(room, len(starts) - 1, index.shape[1], dim * pairwise)
    kernels.add_up(*fields, dim, sums, terms)
    return kernels.Summary(*fields, starts, sums[0], terms[0])


def summary_slope(summary: kernels.Summary, sources: Sources) -> Tensor:
    """The slope of the matrix."""
    out = empty(*summary.matrix.shape)
    matrix_slopes(*summary[:4], sources, 0, out.numpy())
    return out


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, owners: np.ndarray, starts: np.ndarray, dim: int
    ) -> tuple[Tensor, Tensor]:
        ctx.summary, ctx.dim = summarise(matrix, index, owners, starts, dim, True, Room()), dim
        ctx.set_materialize_grads(False)
        return torch.from_numpy(ctx.summary.terms[0]), torch.from_numpy(ctx.summary.terms[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        summary, times = ctx.summary, np.eye(2, dtype=np.float32)
        parts = [
            summary_slope(summary, Sources(ctx.dim, sums, array(slopes), own))
            for sums, slopes, own in zip(
                (summary.sums[:0], summary.sums), gradients, times, strict=True
            )
            if slopes is not None
        ]
        return functools.reduce(Tensor.add_, parts), None, None, None, None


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
