"""The linear and pairwise terms of a factorisation machine, from distinct rows."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.sums import FieldRows, Summary, add_up, sum_buffers
from leanrec.kernels.train.grads import GradParts, matrix_grads
from leanrec.ops.tensors import array, empty, use_kernels


def summarise(
    matrix: Tensor,
    index: Tensor,
    vocabs: np.ndarray,
    starts: np.ndarray,
    dim: int,
    pairwise: bool,
    workspace: Workspace,
) -> Summary:
    """The kernel's work, without autograd. The second term is zero unless it is `pairwise`."""
    fields = FieldRows(array(matrix), array(index), vocabs, starts)
    sums, terms = sum_buffers(workspace, len(starts) - 1, index.shape[1], dim if pairwise else 0)
    add_up(fields, dim, sums, terms)
    return Summary(fields, sums[0], terms[0])


def summary_grad(summary: Summary, grad_parts: GradParts) -> Tensor:
    """The gradient of the matrix."""
    out = empty(*summary.fields.matrix.shape)
    matrix_grads(summary.fields, grad_parts, 0, out.numpy())
    return out


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, vocabs: np.ndarray, starts: np.ndarray, dim: int
    ) -> tuple[Tensor, Tensor]:
        ctx.summary = summarise(matrix, index, vocabs, starts, dim, True, Workspace())
        ctx.dim = dim
        ctx.set_materialize_grads(False)
        return torch.from_numpy(ctx.summary.terms[0]), torch.from_numpy(ctx.summary.terms[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        summary = ctx.summary
        linear, pairwise = gradients
        only_linear, only_pairwise = np.eye(2, dtype=np.float32)
        terms = []
        if linear is not None:
            terms.append(GradParts(ctx.dim, summary.sums[:0], array(linear), only_linear))
        if pairwise is not None:
            terms.append(GradParts(ctx.dim, summary.sums, array(pairwise), only_pairwise))
        parts = (summary_grad(summary, term) for term in terms)
        return functools.reduce(Tensor.add_, parts), None, None, None, None


def sums_torch(matrix: Tensor, index: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`sums` in PyTorch alone."""
    rows = torch.nn.functional.embedding(index, matrix)
    vectors = rows[..., :dim]
    pairwise = 0.5 * (vectors.sum(0).square() - vectors.square().sum(0)).sum(1)
    return rows[..., dim:].sum((0, 2)), pairwise


def sums(
    matrix: Tensor, index: Tensor, vocabs: np.ndarray, starts: np.ndarray, dim: int
) -> tuple[Tensor, Tensor]:
    """Per example: the sum of the linear weights, and of the dot products of all field pairs."""
    if not use_kernels(matrix):
        return sums_torch(matrix, index, dim)
    return _Sums.apply(matrix, index, vocabs, starts, dim)
