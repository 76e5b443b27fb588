"""ROBE's blocks. `kernels.forward.tables.windows` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from leanrec.kernels.forward.tables.windows import window_grads, windows_into
from leanrec.ops.tensors import array, empty, use_kernels


class _Windows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, turns: Tensor, width: int) -> Tensor:
        ctx.shape = pairs.shape
        ctx.turns = array(turns)
        out = empty(len(pairs), width)
        windows_into(array(pairs), ctx.turns, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        out = empty(*ctx.shape)
        window_grads(array(gradients[0]), ctx.turns, out.numpy())
        return out, None, None


def windows_torch(pairs: Tensor, turns: Tensor, width: int) -> Tensor:
    """`windows` in PyTorch alone."""
    turns = turns[..., None]
    places = (turns >> 1) + torch.arange(pairs.shape[2] // 2, device=pairs.device)
    signs = (1 - 2 * (turns & 1)).to(pairs.dtype)
    return (pairs.gather(2, places) * signs).flatten(1)[:, :width]


def windows(pairs: Tensor, turns: Tensor, width: int) -> Tensor:
    """`[ids, width]`: each ID's blocks, end to end."""
    if not use_kernels(pairs) or pairs.dtype != torch.float32:
        return windows_torch(pairs, turns, width)
    return _Windows.apply(pairs, turns, width)
