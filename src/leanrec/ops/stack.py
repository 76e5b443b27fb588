"""A batch's field vectors side by side."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.forward.stack import stack_grads, stack_rows
from leanrec.ops.tensors import array, compute_dtype, empty, use_kernels


def gather_fields(matrix: Tensor, index: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """`[batch, fields, dim]` in float32 or bfloat16."""
    out = empty(index.shape[1], len(index), dim, dtype=dtype)
    stack_rows(array(matrix), array(index), array(out))
    return out


def scatter_fields(gradient: Tensor, index: Tensor, vocabs: np.ndarray, out: Tensor) -> None:
    """Add `[batch, fields, dim]` into the rows of `out`."""
    stack_grads(array(gradient), array(index), vocabs, array(out))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, vocabs: np.ndarray, dim: int, dtype: torch.dtype
    ) -> Tensor:
        ctx.shape = matrix.shape
        ctx.index = index
        ctx.vocabs = vocabs
        return gather_fields(matrix, index, dim, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = empty(*ctx.shape).zero_()
        scatter_fields(gradients[0], ctx.index, ctx.vocabs, out)
        return out, None, None, None, None


def stack_torch(matrix: Tensor, index: Tensor, dim: int) -> Tensor:
    """`stack` in PyTorch alone."""
    return torch.nn.functional.embedding(index.T, matrix[:, :dim])


def stack(matrix: Tensor, index: Tensor, vocabs: np.ndarray, dim: int) -> Tensor:
    """`[batch, fields, dim]`."""
    if not use_kernels(matrix):
        return stack_torch(matrix, index, dim)
    return _Stack.apply(matrix, index, vocabs, dim, compute_dtype(matrix))
