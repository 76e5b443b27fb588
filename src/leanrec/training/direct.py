"""The step of a network whose IDs read one table, with that table kept out of autograd."""

import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.backbones.fields import arrange
from leanrec.data.examples import Batch
from leanrec.kernels import bags
from leanrec.kernels import direct as kernels
from leanrec.kernels.distinct import distinct_arrays
from leanrec.kernels.slopes import Sources, matrix_slopes
from leanrec.kernels.sums import Summary, add_up, sum_room
from leanrec.kernels.tensors import Room, array
from leanrec.nn import Embedder, Rows
from leanrec.nn.layer import Tabled
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)
_EVEN = _NONE.ravel()  # the weights of a mean


class Direct:
    """Call `read` and `write` in turn."""

    def __init__(self, network: Network, tabled: Tabled, table: RowAdagrad) -> None:
        self._table, self._log_gains, self._room = table, tabled.log_gains, Room()
        self._layout = network.layout
        anchor = tabled.table.anchor
        self._anchor = tuple(map(array, anchor)) if anchor else (_NONE, _NONE.ravel())
        self._mask = _NONE.astype(bool) if tabled.mask is None else array(tabled.mask)

    @classmethod
    def of(cls, network: Network, tables: Mapping[Rows, RowAdagrad]) -> Self | None:
        """For a network on the CPU that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed:
            return None
        tabled = embedder.layer.tabled()
        return cls(network, tabled, tables[tabled.table]) if tabled else None

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`kernels.sums.summarise` of the batch's vectors."""
        room, (records, clock) = self._room, self._table.records
        bounds = batch.starts[self._layout.first_fields]
        rows, own_starts, inverse = distinct_arrays(batch.ids, bounds, room)
        index, owners, starts, lists = arrange(
            self._layout, batch, own_starts, torch.from_numpy(inverse)
        )
        gains = _NONE if self._log_gains is None else np.exp(array(self._log_gains))
        matrix = weights = room("weights", (starts[-1], records.shape[1] - 2))
        if len(gains) or len(self._anchor[0]) or len(self._mask):
            matrix = room("matrix", weights.shape)
        fields = matrix, index.numpy(), owners
        self._read = (
            records,
            clock,
            gains,
            *self._anchor,
            self._mask,
            rows,
            weights,
            *fields,
            own_starts,
        )
        self._lists = [(items.numpy(), ends.numpy(), _EVEN) for items, ends in lists.values()]
        sums, terms = sum_room(room, len(starts) - 1, batch.size, dim * pairwise)
        if lists:
            kernels.read(*self._read, dim, sums[:0], terms[:0])
            for own, means in zip(self._lists, self._means(matrix, batch.size), strict=True):
                bags.pool_into(matrix, *own, means)
            add_up(*fields, dim, sums, terms)
        else:
            kernels.read(*self._read, dim, sums, terms)
        self._summary = Summary(*fields, starts, sums[0], terms[0])
        return self._summary

    def _means(self, matrix: np.ndarray, size: int) -> np.ndarray:
        """`[lists, size, width]`: the end of the matrix, or of its slope."""
        return matrix[len(matrix) - len(self._lists) * size :].reshape(len(self._lists), size, -1)

    def _item_slopes(self, sources: Sources) -> np.ndarray:
        d_matrix = self._room("slopes", self._summary.matrix.shape)
        matrix_slopes(*self._summary[:4], sources, self._layout.vocabularies, d_matrix)
        d_means = self._means(d_matrix, len(sources.slopes))
        shape = len(d_matrix) - len(d_means) * len(sources.slopes), d_matrix.shape[1]
        parts = self._room("items", (len(d_means), *shape))
        for own, slopes, part in zip(self._lists, d_means, parts, strict=True):
            bags.spread(*own, slopes, part)
        return functools.reduce(np.add, parts)

    def write(self, sources: Sources, pace: float) -> None:
        """Step the table at `pace` times its rate, and leave the gains with their gradient."""
        d_items = self._item_slopes(sources) if self._lists else _NONE
        d_gains = kernels.write(*self._read, sources, d_items, self._table.tick(pace))
        if self._log_gains is not None:
            self._log_gains.grad = torch.from_numpy(d_gains)
