"""Batch normalisation and Mish in one, for rows that each stand for several examples.

`shares` is each row's part of the batch, and sums to 1. With it, the result and its gradients are
those of the batch in which every row is repeated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.jit import inline, share, thread_count, threaded
from leanrec.kernels.simd import LANES, add, exp, load, splat, store
from leanrec.kernels.tensors import array, use_kernels

EPSILON = 1e-5


def _totals(kernel: Callable[..., None], values: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """`[2, width]`: the total of the sums that a kernel's threads write."""
    sums = np.zeros((thread_count(), 2, values.shape[1]), np.float32)
    kernel(values, *others, sums)
    return sums.sum(0)


@inline
def _keep(mine: np.ndarray, out: np.ndarray) -> None:
    for line in range(2):
        for column in range(out.shape[1]):
            out[line, column] = mine[line, column]


@threaded
def _moments(
    task: int, tasks: int, values: np.ndarray, shares: np.ndarray, sums: np.ndarray
) -> None:
    """Each thread's weighted sums of `x - x[0]` and of its square. The shift keeps precision."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    mine = np.zeros((2, width + LANES), np.float32)
    for row in range(first, last):
        for column in range(0, width, LANES):
            left = width - column
            apart = load(values, row * width + column, left) - load(values, column, left)
            weighted = apart * splat(shares[row])
            add(mine, column, LANES, weighted)
            add(mine, width + LANES + column, LANES, weighted * apart)
    _keep(mine, sums[task])


@threaded
def _activate(
    task: int, tasks: int, values: np.ndarray, affine: np.ndarray, out: np.ndarray
) -> None:
    """`mish(x * affine[0] + affine[1])`, where `tanh(softplus(z)) = n / (n + 2)`."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    two = splat(2.0)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            z = load(values, at, left) * load(affine, column, left)
            z = z + load(affine, width + column, left)
            e = exp(z)
            n = e * (e + two)
            store(out, at, left, z * n / (n + two))


@threaded
def _slopes(
    task: int,
    tasks: int,
    values: np.ndarray,
    affine: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Mish's backward pass, and each thread's sums of it and of it times `x - affine[2]`."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    mine = np.zeros((2, width + LANES), np.float32)
    one, two, four = splat(1.0), splat(2.0), splat(4.0)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            x = load(values, at, left)
            z = x * load(affine, column, left) + load(affine, width + column, left)
            e = exp(z)
            n = e * (e + two)
            inverse = one / (n + two)
            slope = (n + four * z * (e * (e + one) * inverse)) * inverse * load(gradient, at, left)
            store(out, at, left, slope)
            add(mine, column, LANES, slope)
            add(
                mine,
                width + LANES + column,
                LANES,
                slope * (x - load(affine, 2 * width + column, left)),
            )
    _keep(mine, sums[task])


@threaded
def _recentre(
    task: int,
    tasks: int,
    values: np.ndarray,
    shares: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out = out * terms[0] - share * (terms[1] + x * terms[2])`."""
    rows, width = values.shape
    first, last = share(task, tasks, rows)
    for row in range(first, last):
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            pull = load(values, at, left) * load(terms, 2 * width + column, left)
            pull = (pull + load(terms, width + column, left)) * splat(shares[row])
            store(out, at, left, load(out, at, left) * load(terms, column, left) - pull)


class _NormMish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, shares: Tensor, weight: Tensor, bias: Tensor) -> Any:
        inputs, parts = array(values), array(shares)
        offset, square = _totals(_moments, inputs, parts)
        mean, variance = array(values[0].float()) + offset, np.maximum(square - offset**2, 0)
        inverse = 1 / np.sqrt(variance + np.float32(EPSILON))
        scale = array(weight) * inverse
        affine, out = (
            np.array([scale, array(bias) - mean * scale, mean]),
            values.new_empty(values.shape),
        )
        _activate(inputs, affine, array(out))
        ctx.inputs = inputs, parts, affine, inverse
        statistics = torch.from_numpy(np.array([mean, variance]))
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parts, affine, inverse = ctx.inputs
        out, (scale, _, mean) = gradients[0].new_empty(inputs.shape), affine
        d_bias, spread = _totals(_slopes, inputs, affine, array(gradients[0]), array(out))
        slant = scale * spread * inverse**2
        _recentre(
            inputs, parts, np.array([scale, scale * d_bias - slant * mean, slant]), array(out)
        )
        return out, None, torch.from_numpy(spread * inverse), torch.from_numpy(d_bias)


def _fits(values: Tensor) -> bool:
    return (
        use_kernels(values) and values.dtype in (torch.float32, torch.bfloat16) and len(values) > 0
    )


def norm_mish_plain(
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
        return norm_mish_plain(values, shares, weight, bias)
    return _NormMish.apply(values, shares.float(), weight, bias)


class _Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.inputs = array(values), np.array([[1], [0], [0]], np.float32).repeat(values.shape[1], 1)
        out = values.new_empty(values.shape)
        _activate(*ctx.inputs, array(out))
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        out = gradients[0].new_empty(gradients[0].shape)
        _totals(_slopes, *ctx.inputs, array(gradients[0]), array(out))
        return out


def mish(values: Tensor) -> Tensor:
    """Mish of `[rows, width]`."""
    return _Mish.apply(values) if _fits(values) else torch.nn.functional.mish(values)
