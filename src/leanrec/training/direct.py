"""The step of a network whose IDs read one table, with that table kept out of autograd."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.data.examples import Batch
from leanrec.kernels import direct as kernels
from leanrec.kernels.distinct import distinct_arrays
from leanrec.kernels.slopes import Sources
from leanrec.kernels.sums import Summary, sum_room
from leanrec.kernels.tensors import Room, array
from leanrec.nn import Embedder, Rows
from leanrec.nn.layer import Tabled
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)


class Direct:
    """Call `read` and `write` in turn."""

    def __init__(self, network: Network, tabled: Tabled, table: RowAdagrad) -> None:
        self._table, self._log_gains, self._room = table, tabled.log_gains, Room()
        self._layout, self._owners = network.layout, np.array(network.layout.owners)
        anchor = tabled.table.anchor
        self._anchor = tuple(map(array, anchor)) if anchor else (_NONE, _NONE.ravel())
        self._mask = _NONE.astype(bool) if tabled.mask is None else array(tabled.mask)

    @classmethod
    def of(cls, network: Network, tables: Mapping[Rows, RowAdagrad]) -> Self | None:
        """For a network on the CPU that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed or len(network.layout.lists):
            return None
        tabled = embedder.layer.tabled()
        return cls(network, tabled, tables[tabled.table]) if tabled else None

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`kernels.sums.summarise` of the batch's vectors."""
        room, (records, clock) = self._room, self._table.records
        bounds = batch.starts[self._layout.first_fields]
        rows, starts, index = distinct_arrays(batch.ids, bounds, room)
        gains = _NONE if self._log_gains is None else np.exp(array(self._log_gains))
        matrix = weights = room("weights", (len(rows), records.shape[1] - 2))
        if len(gains) or len(self._anchor[0]) or len(self._mask):
            matrix = room("matrix", weights.shape)
        fields = matrix, index.reshape(len(self._owners), batch.size), self._owners, starts
        sums, terms = sum_room(room, len(starts) - 1, batch.size, dim * pairwise)
        self._read = records, clock, gains, *self._anchor, self._mask, rows, weights, *fields
        kernels.read(*self._read, dim, sums, terms)
        return Summary(*fields, sums[0], terms[0])

    def write(self, sources: Sources, pace: float) -> None:
        """Step the table at `pace` times its rate, and leave the gains with their gradient."""
        d_gains = kernels.write(*self._read, sources, self._table.tick(pace))
        if self._log_gains is not None:
            self._log_gains.grad = torch.from_numpy(d_gains)
