"""Pooling lists of rows. List `b` holds the rows `index[offsets[b]:offsets[b + 1]]`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.jit import inline, serial
from leanrec.kernels.simd import LANES, load, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_NONE = np.empty(0, np.float32)


@inline
def _weight(weights: np.ndarray, item: int, even: float) -> float:
    return weights[item] if len(weights) else even


@serial
def pool_rows(
    matrix: np.ndarray, index: np.ndarray, offsets: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """The forward kernel. With no `weights`, it takes means."""
    batch, width = out.shape
    for bag in range(batch):
        even = np.float32(1 / max(offsets[bag + 1] - offsets[bag], 1))
        for column in range(0, width, LANES):
            summed = splat(0.0)
            for item in range(offsets[bag], offsets[bag + 1]):
                row = load(matrix, index[item] * width + column, width - column)
                summed = summed + splat(_weight(weights, item, even)) * row
            store(out, bag * width + column, width - column, summed)


@serial
def _backward(
    matrix: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    d_matrix: np.ndarray,
    d_weights: np.ndarray,
) -> None:
    batch, width = gradient.shape
    for bag in range(batch):
        even = np.float32(1 / max(offsets[bag + 1] - offsets[bag], 1))
        for column in range(0, width, LANES):
            left = width - column
            slope = load(gradient, bag * width + column, left)
            for item in range(offsets[bag], offsets[bag + 1]):
                at, weight = index[item] * width + column, splat(_weight(weights, item, even))
                if len(d_matrix):
                    store(d_matrix, at, left, load(d_matrix, at, left) + weight * slope)
                if len(d_weights):
                    d_weights[item] += total(slope * load(matrix, at, left))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Tensor:
        given = _NONE if weights is None else array(weights)
        ctx.inputs = array(matrix), array(index), array(offsets), given
        out = torch.empty(len(offsets) - 1, matrix.shape[1])
        pool_rows(*ctx.inputs, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_matrix, learned = torch.zeros(ctx.inputs[0].shape), ctx.needs_input_grad[3]
        d_weights = torch.zeros(len(ctx.inputs[3]) * learned)
        _backward(*ctx.inputs, array(gradients[0]), d_matrix.numpy(), d_weights.numpy())
        return d_matrix, None, None, d_weights if learned else None


def pool_plain(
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
        return pool_plain(matrix, index, offsets, weights)
    return _Pool.apply(matrix, index.int(), offsets, None if weights is None else weights.float())


class _Dots(torch.autograd.Function):
    """The other half of `_Pool`: each one's forward pass is part of the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
        offsets, out = np.arange(len(index) + 1) * index.shape[1], torch.zeros(index.shape)
        ctx.bags, ctx.queries = (array(matrix), array(index).ravel(), offsets), array(queries)
        _backward(*ctx.bags, _NONE, ctx.queries, _NONE.reshape(0, 0), out.numpy().ravel())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights = array(gradients[0]).ravel()
        d_matrix, d_queries = torch.zeros(ctx.bags[0].shape), torch.empty(ctx.queries.shape)
        pool_rows(*ctx.bags, weights, d_queries.numpy())
        _backward(*ctx.bags, weights, ctx.queries, d_matrix.numpy(), _NONE)
        return d_matrix, None, d_queries


def dots_plain(matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
    """`dots` in PyTorch alone."""
    return (torch.nn.functional.embedding(index, matrix) * queries[:, None]).sum(2)


def dots(matrix: Tensor, index: Tensor, queries: Tensor) -> Tensor:
    """`[lists, length]`: the dot product of each list's rows with its query."""
    if not use_kernels(matrix) or matrix.dtype != torch.float32:
        return dots_plain(matrix, index, queries)
    return _Dots.apply(matrix, index.int(), queries)
