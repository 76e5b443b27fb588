"""The vectors of a sharded table, on their way back to the ranks that asked for them."""

from typing import Any

import torch
from torch import Tensor

from leanrec.distributed.sharding import ShardLookup
from leanrec.ops.tensors import array


class _Returned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, lookup: ShardLookup) -> Tensor:
        ctx.lookup = lookup
        return torch.from_numpy(lookup.vectors(array(values)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(ctx.lookup.grads(array(gradients[0]))), None


def returned(values: Tensor, lookup: ShardLookup) -> Tensor:
    """`lookup.vectors`, with a backward pass. If one rank takes that, all must."""
    return _Returned.apply(values, lookup)
