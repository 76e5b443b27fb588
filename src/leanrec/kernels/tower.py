"""A tower's layers after the first, in training, with one pass over each layer's values.

PyTorch takes one pass to copy the bias, one for ReLU, and two more on the way back. The last layer
has one unit, so it joins the pass before it, where a matrix product would be mostly waste.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from leanrec.kernels.jit import share, threaded
from leanrec.kernels.simd import LANES, add, clamp, load, splat, store, total
from leanrec.kernels.tensors import array, use_kernels

_NONE = np.empty(0, np.float32)


@threaded
def _rectify(
    tasks: int, values: np.ndarray, bias: np.ndarray, last: np.ndarray, out: np.ndarray
) -> None:
    """`values = relu(values + bias)` and then, unless `last` is empty, `out = values @ last`."""
    rows, width = values.shape
    for task in prange(tasks):
        first, stop = share(task, tasks, rows)
        for row in range(first, stop):
            summed = splat(0.0)
            for column in range(0, width, LANES):
                at, left = row * width + column, width - column
                value = load(values, at, left) + load(bias, column, left)
                value = clamp(value, splat(0.0), splat(np.inf))
                store(values, at, left, value)
                if len(last):
                    summed = summed + value * load(last, column, left)
            if len(last):
                out[row] = total(summed)


@threaded
def _slopes(
    tasks: int, values: np.ndarray, slopes: np.ndarray, last: np.ndarray, d_out: np.ndarray
) -> np.ndarray:
    """`_rectify` backwards, within `slopes`. Gives each thread's slopes of `bias` and `last`."""
    rows, width = values.shape
    sums = np.empty((tasks, 2, width), np.float32)
    for task in prange(tasks):
        first, stop = share(task, tasks, rows)
        mine = np.zeros((2, width + LANES), np.float32)
        for row in range(first, stop):
            for column in range(0, width, LANES):
                at, left = row * width + column, width - column
                value = load(values, at, left)
                if len(last):
                    slope = splat(d_out[row]) * load(last, column, left)
                    add(mine, width + LANES + column, LANES, splat(d_out[row]) * value)
                else:
                    slope = load(slopes, at, left)
                slope = slope * clamp(value * splat(1e30), splat(0.0), splat(1.0))
                store(slopes, at, left, slope)
                add(mine, column, LANES, slope)
        sums[task] = mine[:, :width]
    return sums


class _Tower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *weights: Tensor) -> Tensor:
        ctx.layers, bias = [], np.zeros(values.shape[1], np.float32)
        for weight, own in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            _rectify(array(values), bias, _NONE, _NONE)
            ctx.layers.append((values, weight := weight.to(values.dtype)))
            values, bias = values @ weight.T, array(own)
        ctx.last, out = (values, array(weights[-2][0])), torch.empty(len(values))
        _rectify(array(values), bias, ctx.last[1], out.numpy())
        return out.add_(weights[-1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (values, last), d_out = ctx.last, gradients[0]
        slopes = torch.empty_like(values)
        sums = torch.from_numpy(_slopes(array(values), array(slopes), last, array(d_out)).sum(0))
        found = [sums[1:], d_out.sum(0, keepdim=True)]
        for values, weight in reversed(ctx.layers):
            d_weight = (values.T @ slopes).float().T  # oneDNN is quicker this way round
            found, slopes = [d_weight, sums[0], *found], slopes @ weight
            sums = torch.from_numpy(_slopes(array(values), array(slopes), _NONE, _NONE).sum(0))
        return slopes, *found


def tower_plain(values: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """`tower` in PyTorch alone."""
    for layer in layers:
        values = layer(values.relu_())
    return values.squeeze(1).float()


def tower(values: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """float32 `[batch]`, from ReLU and then a layer, in turn. It overwrites `values`."""
    if not use_kernels(values):
        return tower_plain(values, layers)
    weights = (weight for layer in layers for weight in (layer.weight, layer.bias))
    return _Tower.apply(values.contiguous(), *weights)
