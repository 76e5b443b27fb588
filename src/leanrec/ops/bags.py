"""Pooling lists of rows. List `b` holds the rows `index[offsets[b]:offsets[b + 1]]`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.forward.bags import dot_into, pool_grads, pool_into
from leanrec.ops.tensors import array, empty, use_kernels

_NONE = np.empty(0, np.float32)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Tensor:
        ctx.matrix = array(matrix)
        ctx.lists = array(index), array(offsets)
        ctx.weights = _NONE if weights is None else array(weights)
        out = empty(len(offsets) - 1, matrix.shape[1])
        pool_into(ctx.matrix, *ctx.lists, ctx.weights, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = array(gradients[0])
        matrix_grad = empty(*ctx.matrix.shape)
        weights_grad = None
        pool_grads(*ctx.lists, ctx.weights, gradient, matrix_grad.numpy())
        if ctx.needs_input_grad[3]:
            weights_grad = empty(len(ctx.weights)).zero_()
            dot_into(ctx.matrix, *ctx.lists, gradient, weights_grad.numpy())
        return matrix_grad, None, None, weights_grad


def pool_torch(
    matrix: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """`pool` in PyTorch alone."""
    return torch.nn.functional.embedding_bag(
        index.long(),
        matrix,
        offsets,
        mode="mean" if weights is None else "sum",
        per_sample_weights=None if weights is None else weights.to(matrix.dtype),
        include_last_offset=True,
    )


def pool(matrix: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """`[lists, width]`: each list's mean or, with a weight per item, its weighted sum."""
    if not use_kernels(matrix) or matrix.dtype != torch.float32:
        return pool_torch(matrix, index, offsets, weights)
    return _Pool.apply(matrix, index.int(), offsets, None if weights is None else weights.float())


def take(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix[rows]` for one-dimensional `rows`, with a faster backward pass than PyTorch's."""
    if not use_kernels(matrix) or matrix.dtype != torch.float32:
        return torch.nn.functional.embedding(rows, matrix)
    return _Pool.apply(matrix, rows.int(), torch.arange(len(rows) + 1, device=rows.device), None)


def combine(matrix: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    """`[lists, width]`: the sum of each line of `index`'s rows, times `weights` of its shape."""
    offsets = torch.arange(0, index.numel() + 1, index.shape[1], device=index.device)
    weights = matrix.new_ones(index.shape) if weights is None else weights
    return pool(matrix, index.flatten(), offsets, weights.flatten())


class _Dots(torch.autograd.Function):
    """The other half of `_Pool`: each one's forward pass is part of the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
        ctx.matrix = array(matrix)
        ctx.lists = array(index).ravel(), np.arange(len(index) + 1) * index.shape[1]
        ctx.queries = array(queries)
        out = empty(*index.shape)
        dot_into(ctx.matrix, *ctx.lists, ctx.queries, out.numpy().ravel())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights = array(gradients[0]).ravel()
        matrix_grad = empty(*ctx.matrix.shape)
        queries_grad = empty(*ctx.queries.shape)
        pool_into(ctx.matrix, *ctx.lists, weights, queries_grad.numpy())
        pool_grads(*ctx.lists, weights, ctx.queries, matrix_grad.numpy())
        return matrix_grad, None, queries_grad


def dots_torch(matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
    """`dots` in PyTorch alone."""
    return (torch.nn.functional.embedding(index, matrix) * queries[:, None]).sum(2)


def dots(matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
    """`[lists, length]`: the dot product of each list's rows with its query."""
    if not use_kernels(matrix) or matrix.dtype != torch.float32:
        return dots_torch(matrix, index, queries)
    return _Dots.apply(matrix, index.int(), queries)
