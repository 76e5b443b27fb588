"""The step of a network whose IDs read one table, with that table kept out of autograd.

It takes the same step as the general path in `trainer`, with far fewer passes and calls.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from leanrec.backbones import Network
from leanrec.backbones.fields import Fields
from leanrec.backbones.fused import fuse
from leanrec.data.examples import Batch
from leanrec.kernels import direct as kernels
from leanrec.kernels.distinct import distinct_arrays
from leanrec.kernels.jit import thread_count
from leanrec.kernels.simd import LANES
from leanrec.kernels.tensors import Room, array, use_kernels
from leanrec.nn import Embedder
from leanrec.nn.layer import Tabled
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)


class Direct:
    """Call `forward` and `backward` in turn. The dense weights are left with their gradients."""

    def __init__(self, network: Network, tabled: Tabled, table: RowAdagrad) -> None:
        self._network, self._table, self._log_gains = network, table, tabled.log_gains
        self._room = Room()
        anchor = tabled.table.anchor
        self._anchor = tuple(map(array, anchor)) if anchor else (_NONE, _NONE.ravel())
        self._owners, head = np.array(network.layout.owners), network.head
        # Where the backbone is a simple sum, the slopes of its first two terms are known.
        fused = fuse(head.backbone.eval(), 1, 0)
        head.train(network.training)
        self._times = np.array(fused.terms[1:3] if fused else [0, 0], np.float32)
        self._wanted = len(np.trim_zeros(self._times, "b"))
        self._dense = not fused or len(fused.widths) > 0

    @classmethod
    def of(cls, network: Network, tables: list[RowAdagrad]) -> Self | None:
        """For a network that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed or len(network.layout.lists):
            return None
        tabled = embedder.layer.tabled()
        return (
            cls(network, tabled, *tables) if tabled and use_kernels(tabled.table.weight) else None
        )

    def forward(self, batch: Batch) -> Tensor:
        """The logits."""
        network, head, (records, clock) = self._network, self._network.head, self._table.records
        room, bounds = self._room, batch.starts[network.layout.first_fields]
        rows, starts, index = distinct_arrays(batch.ids, bounds, room)
        index = index.reshape(len(self._owners), batch.size)
        gains = _NONE if self._log_gains is None else np.exp(array(self._log_gains))
        matrix = weights = room("weights", (len(rows), records.shape[1] - 2))
        if len(gains) or len(self._anchor[0]):
            matrix = room("matrix", weights.shape)
        groups = min(thread_count(), len(starts) - 1) if self._wanted else 0
        parts = -(-network.dim // LANES) if self._wanted == 2 else 0
        sums = room("sums", (groups, parts, batch.size, LANES))
        terms = room("terms", (groups, 2, batch.size))
        ids = rows, starts, index, self._owners, network.dim
        self._read = records, clock, gains, *self._anchor, *ids, weights, matrix, sums
        kernels.read(*self._read, terms)
        if not self._dense:
            return torch.from_numpy(head.bias.item() + (head.scale.item() * self._times) @ terms[0])
        self._fields = Fields(
            torch.from_numpy(matrix).requires_grad_(),
            torch.from_numpy(index),
            *(self._owners, starts, network.dim, {}),
            None if batch.numbers is None else torch.from_numpy(batch.numbers),
            torch.from_numpy(terms[0]) if self._wanted else None,
        )
        return head(self._fields)

    def backward(self, logits: Tensor, slope: Tensor, pace: float) -> None:
        """Step the table at `pace` times its rate, against this `slope` of the logits."""
        head, d_matrix, d_terms = self._network.head, _NONE, _NONE
        if self._dense:
            logits.backward(slope)
            if (found := self._fields.matrix.grad) is not None:
                d_matrix = array(found)
        else:
            head.bias.grad = slope.sum(0, keepdim=True)
        if self._wanted:
            d_terms = np.stack(
                [slope.numpy() * times for times in head.scale.item() * self._times], 1
            )
        d_gains = kernels.write(*self._read, d_terms, d_matrix, self._table.tick(pace))
        if self._log_gains is not None:
            self._log_gains.grad = torch.from_numpy(d_gains)
