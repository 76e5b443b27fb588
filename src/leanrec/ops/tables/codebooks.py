"""Product quantisation. `kernels.forward.tables.codebooks` describes the arguments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.forward.tables.codebooks import decode, entry_grads, nearest_into
from leanrec.ops.tensors import array, empty, use_kernels


def nearest_torch(
    vectors: Tensor, choices: Tensor, codebook: Tensor, groups: Tensor, count: int
) -> Tensor:
    """`nearest` in PyTorch alone."""
    squares = (vectors.detach().float()[:, None] - codebook.detach().float()).square()
    distances = squares.new_zeros(*squares.shape[:2], count).index_add(2, groups, squares)
    barred = torch.arange(len(codebook), device=vectors.device) >= choices[:, None]
    return distances.masked_fill(barred[..., None], torch.inf).argmin(1).to(torch.uint8)


def nearest(
    vectors: Tensor, choices: Tensor, codebook: Tensor, groups: Tensor, count: int
) -> Tensor:
    """uint8 `[vectors, count]`: the nearest entry in each of the `count` groups."""
    if not use_kernels(vectors):
        return nearest_torch(vectors, choices, codebook, groups, count)
    codes = empty(len(vectors), count, dtype=torch.uint8)
    given = vectors.float(), choices, codebook.float(), groups
    nearest_into(*map(array, given), codes.numpy())
    return codes


def entries_torch(codes: Tensor, codebook: Tensor, groups: Tensor) -> Tensor:
    """`[vectors, width]`: what `codes` stand for."""
    return codebook.gather(0, codes.index_select(1, groups).long())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, codes: Tensor, codebook: Tensor, groups: Tensor
    ) -> Tensor:
        ctx.codes = array(codes)
        ctx.groups = array(groups)
        ctx.shape = codebook.shape
        out = empty(*vectors.shape)
        decode(ctx.codes, array(codebook), ctx.groups, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parts = np.zeros((thread_count(), *ctx.shape), np.float32)
        entry_grads(ctx.codes, array(gradients[0]), ctx.groups, parts)
        return gradients[0], None, torch.from_numpy(parts.sum(0)), None


def straight_through_torch(
    vectors: Tensor, codes: Tensor, codebook: Tensor, groups: Tensor
) -> Tensor:
    """`straight_through` in PyTorch alone."""
    return entries_torch(codes, codebook, groups) + (vectors - vectors.detach())


def straight_through(vectors: Tensor, codes: Tensor, codebook: Tensor, groups: Tensor) -> Tensor:
    """What `codes` stand for. Its gradient goes both to those entries and to `vectors`."""
    if not use_kernels(vectors) or vectors.dtype != torch.float32:
        return straight_through_torch(vectors, codes, codebook, groups)
    return _StraightThrough.apply(vectors, codes, codebook, groups)
