"""BatchNorm and Mish over distinct IDs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.forward.norm import affine_mish, mish_grads, norm_grads, sum_moments
from leanrec.ops.tensors import array, use_kernels

EPSILON = 1e-5


def _column_sums(kernel: Callable[..., None], values: np.ndarray, *rest: np.ndarray) -> np.ndarray:
    """`[2, width]`: the total of the sums that a kernel's threads write."""
    sums = np.zeros((thread_count(), 2, values.shape[1]), np.float32)
    kernel(values, *rest, sums)
    return sums.sum(0)


class _NormMish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, shares: Tensor, weight: Tensor, bias: Tensor) -> Any:
        inputs = array(values)
        parts = array(shares)
        offset, square = _column_sums(sum_moments, inputs, parts)
        mean = array(values[0].float()) + offset
        variance = np.maximum(square - offset**2, 0)
        inverse = 1 / np.sqrt(variance + np.float32(EPSILON))
        scale = array(weight) * inverse
        affine = np.array([scale, array(bias) - mean * scale, mean])
        out = values.new_empty(values.shape)
        affine_mish(inputs, affine, array(out))
        ctx.inputs = inputs, parts, affine, inverse
        statistics = torch.from_numpy(np.array([mean, variance]))
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parts, affine, inverse = ctx.inputs
        out = gradients[0].new_empty(inputs.shape)
        scale, _, mean = affine
        bias_grad, spread = _column_sums(
            mish_grads, inputs, affine, array(gradients[0]), array(out)
        )
        slant = scale * spread * inverse**2
        terms = np.array([scale, scale * bias_grad - slant * mean, slant])
        norm_grads(inputs, parts, terms, array(out))
        return out, None, torch.from_numpy(spread * inverse), torch.from_numpy(bias_grad)


def _fits(values: Tensor) -> bool:
    known_type = values.dtype in (torch.float32, torch.bfloat16)
    return use_kernels(values) and known_type and len(values) > 0


def norm_mish_torch(
    values: Tensor, shares: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """`norm_mish` in PyTorch alone."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    mean = (wide * shares[:, None]).sum(0)
    variance = ((wide - mean).square() * shares[:, None]).sum(0)
    out = torch.nn.functional.mish((wide - mean) * (variance + EPSILON).rsqrt() * weight + bias)
    return out.to(values.dtype), torch.stack([mean, variance]).detach()


def norm_mish(
    values: Tensor, shares: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """`mish(batch_norm(values))` for `[rows, width]`, and `[2, width]`: the mean and variance."""
    if not _fits(values) or weight.dtype != torch.float32:
        return norm_mish_torch(values, shares, weight, bias)
    return _NormMish.apply(values, shares.float(), weight, bias)


class _Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.inputs = array(values), np.array([[1], [0], [0]], np.float32).repeat(values.shape[1], 1)
        out = values.new_empty(values.shape)
        affine_mish(*ctx.inputs, array(out))
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        out = gradients[0].new_empty(gradients[0].shape)
        _column_sums(mish_grads, *ctx.inputs, array(gradients[0]), array(out))
        return out


def mish(values: Tensor) -> Tensor:
    """Mish of `[rows, width]`."""
    return _Mish.apply(values) if _fits(values) else torch.nn.functional.mish(values)
