"""The step of a network whose IDs read one table, with that table kept out of autograd."""

import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.backbones.fields import arrange
from leanrec.features.examples import Batch, Layout
from leanrec.kernels.compiler.workspace import Room
from leanrec.kernels.forward import bags
from leanrec.kernels.forward.sums import Summary, add_up, sum_room
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.kernels.train import table as kernels
from leanrec.kernels.train.grads import Sources, matrix_slopes
from leanrec.nn import Embedder, Rows
from leanrec.nn.layer import Tabled
from leanrec.ops.tensors import array
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)
_EVEN = _NONE.ravel()  # the weights of a mean


class Direct:
    """Call `read` and `write` in turn."""

    def __init__(self, layout: Layout, tabled: Tabled, tables: Mapping[Rows, RowAdagrad]) -> None:
        self._layout, self._tabled, self._room = layout, tabled, Room()
        self._table, self._s = tables[tabled.table], tabled.s and tables[tabled.s]
        anchor = tabled.table.anchor
        self._old = array(anchor[0]) if anchor else _NONE
        self._scale = array(anchor[1]) if anchor else _NONE
        self._mask = _NONE.astype(bool) if tabled.mask is None else array(tabled.mask)
        self._plain = not anchor and all(part is None for part in tabled[1:])

    @classmethod
    def of(cls, network: Network, tables: Mapping[Rows, RowAdagrad]) -> Self | None:
        """For a network on the CPU that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed:
            return None
        tabled = embedder.layer.tabled()
        return cls(network.layout, tabled, tables) if tabled else None

    def _lookup(self, count: int) -> tuple[kernels.Table, kernels.Table, kernels.Lookup]:
        """The table, its thresholds and the rest of the look-up, with room for `count` rows."""
        room, tabled, (records, clock) = self._room, self._tabled, self._table.records
        shape = count, records.shape[1] - 2
        table = s = kernels.Table(records, clock, room("weights", shape))
        shrink = 0.0, _NONE
        if self._s and tabled.offset is not None:
            s = kernels.Table(*self._s.records, room("s", shape))
            shrink = tabled.offset.item(), room("shrink", shape)
        gains = _NONE if tabled.log_gains is None else np.exp(array(tabled.log_gains))
        return table, s, kernels.Lookup(self._old, self._scale, *shrink, self._mask, gains)

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`kernels.sums.summarise` of the batch's vectors."""
        room, layout = self._room, self._layout
        rows, own, inverse = distinct_arrays(batch.ids, batch.starts[layout.first_fields], room)
        index, owners, starts, lists = arrange(layout, batch, own, torch.from_numpy(inverse))
        self._lists = [(items.numpy(), ends.numpy(), _EVEN) for items, ends in lists.values()]
        self._read = *self._lookup(starts[-1]), rows, own
        weights = self._read[0].weights
        matrix = weights if self._plain else room("matrix", weights.shape)
        fields = matrix, index.numpy(), owners
        sums, terms = sum_room(room, len(starts) - 1, batch.size, dim * pairwise)
        groups = slice(0 if lists else None)
        kernels.read(self._read, Summary(*fields, starts, sums[groups], terms[groups]), dim)
        if lists:
            for items, means in zip(self._lists, self._means(matrix, batch.size), strict=True):
                bags.pool_into(matrix, *items, means)
            add_up(*fields, dim, sums, terms)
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

    def write(self, sources: Sources) -> None:
        """Step the table, and leave the gains with their gradient."""
        d_items = self._item_slopes(sources) if self._lists else _NONE
        rates = self._table.tick(), self._s.tick() if self._s else 0.0
        d_gains = np.empty_like(self._read[2].gains)
        kernels.write(self._read, self._summary, sources, d_items, rates, d_gains)
        if self._tabled.log_gains is not None:
            self._tabled.log_gains.grad = torch.from_numpy(d_gains)
