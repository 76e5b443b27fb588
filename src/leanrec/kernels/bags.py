"""The mean vector of each list. List `b` holds the rows `index[offsets[b]:offsets[b + 1]]`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.jit import serial
from leanrec.kernels.simd import LANES, load, splat, store
from leanrec.kernels.tensors import array, use_kernels


@serial
def _forward(matrix: np.ndarray, index: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    batch, width = out.shape
    for bag in range(batch):
        scale = splat(1 / max(offsets[bag + 1] - offsets[bag], 1))
        for column in range(0, width, LANES):
            summed = splat(0.0)
            for item in range(offsets[bag], offsets[bag + 1]):
                summed = summed + load(matrix, index[item] * width + column, width - column)
            store(out, bag * width + column, width - column, summed * scale)


@serial
def _backward(
    gradient: np.ndarray, index: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    batch, width = gradient.shape
    for bag in range(batch):
        scale = splat(1 / max(offsets[bag + 1] - offsets[bag], 1))
        for column in range(0, width, LANES):
            left = width - column
            slope = load(gradient, bag * width + column, left) * scale
            for item in range(offsets[bag], offsets[bag + 1]):
                at = index[item] * width + column
                store(out, at, left, load(out, at, left) + slope)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
        ctx.shape, ctx.bags = matrix.shape, (array(index), array(offsets))
        out = torch.empty(len(offsets) - 1, matrix.shape[1])
        _forward(array(matrix), *ctx.bags, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = torch.zeros(ctx.shape)
        _backward(array(gradients[0]), *ctx.bags, out.numpy())
        return out, None, None


def mean_plain(matrix: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """`mean` in PyTorch alone."""
    return torch.nn.functional.embedding_bag(
        index.long(), matrix, offsets, mode="mean", include_last_offset=True
    )


def mean(matrix: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """`[lists, width]`. An empty list gives zeros."""
    if not use_kernels(matrix):
        return mean_plain(matrix, index, offsets)
    return _Mean.apply(matrix, index, offsets)
