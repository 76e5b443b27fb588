"""A tensor train's product. `kernels.forward.tables.cores` describes the arguments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.forward.tables.cores import Slices, contract_into, slice_grads
from leanrec.ops.tensors import array, empty, use_kernels


class _Contract(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, middle: Tensor, last: Tensor, places: Tensor) -> Tensor:
        ctx.slices = Slices(*map(array, (first, middle, last, places)))
        lines = first.shape[1] * middle.shape[2] // middle.shape[1]
        out = empty(places.shape[1], lines, last.shape[1])
        contract_into(ctx.slices, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        first, middle, last, _ = ctx.slices
        first_parts = np.zeros((thread_count(), *first.shape), np.float32)
        last_parts = np.zeros((thread_count(), *last.shape), np.float32)
        middle_grads = empty(*middle.shape).zero_()
        slice_grads(ctx.slices, array(gradients[0]), first_parts, middle_grads.numpy(), last_parts)
        first_grads = torch.from_numpy(first_parts.sum(0))
        return first_grads, middle_grads, torch.from_numpy(last_parts.sum(0)), None


def contract_torch(first: Tensor, middle: Tensor, last: Tensor) -> Tensor:
    """`contract` in PyTorch alone, given one slice of each core for each vector."""
    partial = (first @ middle).unflatten(2, (-1, last.shape[2])).flatten(1, 2)
    return (partial @ last.transpose(1, 2)).flatten(1)


def contract(first: Tensor, middle: Tensor, last: Tensor, places: Tensor) -> Tensor:
    """`[vectors, a * b * c]`"""
    if use_kernels(first) and first.dtype == torch.float32:
        return _Contract.apply(first, middle, last, places).flatten(1)
    cores = zip((first, middle, last), places, strict=True)
    return contract_torch(*(slices.index_select(0, own) for slices, own in cores))
