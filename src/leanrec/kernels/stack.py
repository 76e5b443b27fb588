"""Laying the fields' vectors side by side, in the type that the dense layers multiply.

`matrix`, `index` and `owners` are as in `sums`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.jit import share, threaded
from leanrec.kernels.simd import LANES, load, store
from leanrec.kernels.tensors import array, compute_dtype, empty, use_kernels

_BLOCK = 32


@threaded
def _forward(task: int, tasks: int, matrix: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    (batch, fields, dim), width = out.shape, matrix.shape[1]
    first, last = share(task, tasks, batch)
    for block in range(first, last, _BLOCK):
        for field in range(fields):
            for column in range(0, dim, LANES):
                for example in range(block, min(block + _BLOCK, last)):
                    row = load(matrix, index[field, example] * width + column, dim - column)
                    store(out, (example * fields + field) * dim + column, dim - column, row)


@threaded
def _backward(
    task: int,
    tasks: int,
    gradient: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    out: np.ndarray,
) -> None:
    (batch, fields, dim), width = gradient.shape, out.shape[1]
    for block in range(0, batch, _BLOCK):
        for field in range(fields):
            if owners[field] % tasks != task:
                continue
            for column in range(0, dim, LANES):
                left = dim - column
                for example in range(block, min(block + _BLOCK, batch)):
                    at = index[field, example] * width + column
                    slope = load(gradient, (example * fields + field) * dim + column, left)
                    store(out, at, left, load(out, at, left) + slope)


def gather_fields(matrix: Tensor, index: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The forward kernel: `[batch, fields, dim]` in float32 or bfloat16."""
    out = empty(index.shape[1], len(index), dim, dtype=dtype)
    _forward(array(matrix), array(index), array(out))
    return out


def scatter_fields(gradient: Tensor, index: Tensor, owners: np.ndarray, out: Tensor) -> None:
    """The backward kernel: add `[batch, fields, dim]` into the rows of `out`."""
    _backward(array(gradient), array(index), owners, array(out))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, owners: np.ndarray, dim: int, dtype: torch.dtype
    ) -> Tensor:
        ctx.shape, ctx.index, ctx.owners = matrix.shape, index, owners
        return gather_fields(matrix, index, dim, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = empty(*ctx.shape).zero_()
        scatter_fields(gradients[0], ctx.index, ctx.owners, out)
        return out, None, None, None, None


def stack_plain(matrix: Tensor, index: Tensor, dim: int) -> Tensor:
    """`stack` in PyTorch alone."""
    return torch.nn.functional.embedding(index.T, matrix[:, :dim])


def stack(matrix: Tensor, index: Tensor, owners: np.ndarray, dim: int) -> Tensor:
    """`[batch, fields, dim]`."""
    if not use_kernels(matrix):
        return stack_plain(matrix, index, dim)
    return _Stack.apply(matrix, index, owners, dim, compute_dtype(matrix))
