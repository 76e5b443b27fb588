"""Soft thresholding, `sign(v) * relu(|v| - sigmoid(s + offset))`.

The gradient passes straight through to `v`, whether or not the weight is pruned.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.jit import serial, share, threaded
from leanrec.kernels.simd import LANES, clamp, exp, load, splat, store
from leanrec.kernels.tensors import array, empty, use_kernels


@serial
def shrink_some(
    values: np.ndarray, s: np.ndarray, offset: float, out: np.ndarray, slopes: np.ndarray
) -> None:
    """The kernel, on one thread. `slopes` are those of `out` by `s`."""
    zero, one = splat(0.0), splat(1.0)
    for at in range(0, values.size, LANES):
        left = values.size - at
        value = load(values, at, left)
        odds = exp(load(s, at, left) + splat(offset))
        threshold = odds / (one + odds)
        shrunk = value - clamp(value, zero - threshold, threshold)
        sign = clamp(shrunk * splat(1e30), zero - one, one)
        store(out, at, left, shrunk)
        store(slopes, at, left, sign * threshold * (threshold - one))


@threaded
def _forward(
    task: int,
    tasks: int,
    values: np.ndarray,
    s: np.ndarray,
    offset: float,
    out: np.ndarray,
    slopes: np.ndarray,
) -> None:
    first, last = share(task, tasks, len(values))
    shrink_some(values[first:last], s[first:last], offset, out[first:last], slopes[first:last])


class _Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, s: Tensor, offset: float) -> Tensor:
        out, ctx.slopes = empty(*values.shape), empty(*values.shape)
        _forward(array(values), array(s), offset, out.numpy(), ctx.slopes.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], gradients[0] * ctx.slopes, None


def shrink_plain(values: Tensor, s: Tensor, offset: Tensor) -> Tensor:
    """`shrink` in PyTorch alone."""
    fixed = values.detach()
    return fixed.sign() * (fixed.abs() - (s + offset).sigmoid()).relu() + (values - fixed)


def shrink(values: Tensor, s: Tensor, offset: Tensor) -> Tensor:
    """`s` broadcasts to the shape of `values`."""
    if not use_kernels(values) or values.dtype != torch.float32:
        return shrink_plain(values, s, offset)
    return _Shrink.apply(values, s.expand_as(values), offset.item())
