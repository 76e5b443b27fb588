"""Summing one step's gradients of the weights that every rank holds.

Of a table, only the touched rows travel.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from leanrec.distributed.group import ProcessGroup
from leanrec.ops.distinct import distinct

Touched = tuple[Tensor, Tensor]
"""Distinct rows of a table, and their gradients."""


class Exchange:
    """Every rank ends with the same sums, so their weights never part."""

    def __init__(self, world: ProcessGroup) -> None:
        self._world = world

    def _rows(self, touched: Touched, sizes: list[int]) -> Touched:
        rows, grads = touched
        own = grads.new_zeros(max(sizes), grads.shape[1] + 1)
        own[: len(rows), 0] = rows.int().view(torch.float32)
        own[: len(rows), 1:] = grads
        every = [torch.empty_like(own) for _ in sizes]
        torch.distributed.all_gather(every, own)
        self._world.sent += own.nbytes
        both = torch.cat([part[:size] for part, size in zip(every, sizes, strict=True)])
        numbers = both[:, 0].contiguous().view(torch.int32)
        rows, _, places = distinct(numbers, np.array([0, len(both)]))
        sums = grads.new_zeros(len(rows), grads.shape[1])
        for part, at in zip(both.split(sizes), places.split(sizes), strict=True):
            sums.index_add_(0, at, part[:, 1:])  # rank by rank, so that a GPU adds in one order
        return rows, sums

    def start(self, weights: Sequence[Tensor]) -> Callable[[], object]:
        """Start to replace the gradients that dense weights on the CPU have so far by their sums.

        Call the result to wait for that.
        """
        grads = {weight: weight.grad for weight in weights if weight.grad is not None}
        flat = torch.cat([grad.flatten() for grad in grads.values()])
        for weight, total in zip(grads, flat.split([w.numel() for w in grads]), strict=True):
            weight.grad = total.view_as(weight)
        return self._world.start_all_reduce(flat.numpy())

    def sum(self, weights: Sequence[Tensor], tables: Sequence[Touched]) -> list[Touched]:
        """Replace the dense `weights`' gradients by their sums, and give those of the `tables`."""
        sizes = weights[0].new_zeros(len(tables), self._world.size)
        sizes[:, self._world.rank] = sizes.new_tensor([len(rows) for rows, _ in tables])
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        flat = torch.cat([part.flatten() for part in (*grads, sizes)])
        torch.distributed.all_reduce(flat)
        self._world.sent += flat.nbytes
        *sums, counts = flat.split([part.numel() for part in (*grads, sizes)])
        for weight, total in zip(weights, sums, strict=True):
            weight.grad = total.view_as(weight)
        pairs = zip(tables, counts.view_as(sizes).int().tolist(), strict=True)
        return [self._rows(table, own) if any(own) else table for table, own in pairs]
