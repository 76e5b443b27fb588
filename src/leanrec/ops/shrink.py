"""PEP's soft threshold."""

from typing import Any

import torch
from torch import Tensor

from leanrec.kernels.train.shrink import shrink_into
from leanrec.ops.tensors import array, empty, use_kernels


class _Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, s: Tensor, offset: float) -> Tensor:
        out = empty(*values.shape)
        ctx.grads = empty(*values.shape)
        shrink_into(array(values), array(s), offset, out.numpy(), ctx.grads.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], gradients[0] * ctx.grads, None


def shrink_torch(values: Tensor, s: Tensor, offset: Tensor) -> Tensor:
    """`shrink` in PyTorch alone."""
    fixed = values.detach()
    return fixed.sign() * (fixed.abs() - (s + offset).sigmoid()).relu() + (values - fixed)


def shrink(values: Tensor, s: Tensor, offset: Tensor) -> Tensor:
    """`s` broadcasts to the shape of `values`."""
    if not use_kernels(values) or values.dtype != torch.float32:
        return shrink_torch(values, s, offset)
    return _Shrink.apply(values, s.expand_as(values), offset.item())
