"""The step of a network whose IDs read one table, with that table kept out of autograd."""

import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.backbones.fields import arrange
from leanrec.features.examples import Batch, Layout
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward import bags
from leanrec.kernels.forward.sums import Summary, add_up, sum_buffers
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.kernels.train import table as kernels
from leanrec.kernels.train.grads import GradParts, matrix_grads
from leanrec.nn import Embedder, Rows
from leanrec.nn.layer import FusedLookup
from leanrec.ops.tensors import array
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)
_EVEN = _NONE.ravel()  # the weights of a mean


class FusedTableStep:
    """Call `read` and `write` in turn."""

    def __init__(
        self, layout: Layout, fused_lookup: FusedLookup, tables: Mapping[Rows, RowAdagrad]
    ) -> None:
        self._layout = layout
        self._fused_lookup = fused_lookup
        self._workspace = Workspace()
        self._table = tables[fused_lookup.table]
        self._s = fused_lookup.s and tables[fused_lookup.s]
        anchor = fused_lookup.table.anchor
        self._old = array(anchor[0]) if anchor else _NONE
        self._scale = array(anchor[1]) if anchor else _NONE
        self._mask = _NONE.astype(bool) if fused_lookup.mask is None else array(fused_lookup.mask)
        self._plain = not anchor and all(part is None for part in fused_lookup[1:])

    @classmethod
    def of(cls, network: Network, tables: Mapping[Rows, RowAdagrad]) -> Self | None:
        """For a network on the CPU that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed:
            return None
        fused_lookup = embedder.layer.fused_lookup()
        return cls(network.layout, fused_lookup, tables) if fused_lookup else None

    def _lookup(self, count: int) -> tuple[kernels.Table, kernels.Table, kernels.Lookup]:
        """The table, its thresholds and the rest of the look-up, with room for `count` rows."""
        workspace = self._workspace
        fused_lookup = self._fused_lookup
        records, clock = self._table.records
        shape = count, records.shape[1] - 2
        table = s = kernels.Table(records, clock, workspace("weights", shape))
        shrink = 0.0, _NONE
        if self._s and fused_lookup.offset is not None:
            s = kernels.Table(*self._s.records, workspace("s", shape))
            shrink = fused_lookup.offset.item(), workspace("shrink", shape)
        gains = _NONE if fused_lookup.log_gains is None else np.exp(array(fused_lookup.log_gains))
        return table, s, kernels.Lookup(self._old, self._scale, *shrink, self._mask, gains)

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`kernels.sums.summarise` of the batch's vectors."""
        workspace = self._workspace
        layout = self._layout
        rows, own, inverse = distinct_arrays(
            batch.ids, batch.starts[layout.first_fields], workspace
        )
        index, vocabs, starts, lists = arrange(layout, batch, own, torch.from_numpy(inverse))
        self._lists = [(items.numpy(), ends.numpy(), _EVEN) for items, ends in lists.values()]
        self._read = *self._lookup(starts[-1]), rows, own
        weights = self._read[0].weights
        matrix = weights if self._plain else workspace("matrix", weights.shape)
        fields = matrix, index.numpy(), vocabs
        sums, terms = sum_buffers(workspace, len(starts) - 1, batch.size, dim * pairwise)
        groups = slice(0 if lists else None)
        kernels.read(self._read, Summary(*fields, starts, sums[groups], terms[groups]), dim)
        if lists:
            for items, means in zip(self._lists, self._means(matrix, batch.size), strict=True):
                bags.pool_into(matrix, *items, means)
            add_up(*fields, dim, sums, terms)
        self._summary = Summary(*fields, starts, sums[0], terms[0])
        return self._summary

    def _means(self, matrix: np.ndarray, size: int) -> np.ndarray:
        """`[lists, size, width]`: the end of the matrix, or of its gradient."""
        return matrix[len(matrix) - len(self._lists) * size :].reshape(len(self._lists), size, -1)

    def _item_grads(self, grad_parts: GradParts) -> np.ndarray:
        matrix_grad = self._workspace("matrix_grad", self._summary.matrix.shape)
        matrix_grads(*self._summary[:4], grad_parts, self._layout.vocabularies, matrix_grad)
        means_grad = self._means(matrix_grad, len(grad_parts.grads))
        shape = len(matrix_grad) - len(means_grad) * len(grad_parts.grads), matrix_grad.shape[1]
        parts = self._workspace("items", (len(means_grad), *shape))
        for own, grads, part in zip(self._lists, means_grad, parts, strict=True):
            bags.spread(*own, grads, part)
        return functools.reduce(np.add, parts)

    def write(self, grad_parts: GradParts) -> None:
        """Step the table, and leave the gains with their gradient."""
        items_grad = self._item_grads(grad_parts) if self._lists else _NONE
        rates = self._table.tick(), self._s.tick() if self._s else 0.0
        gains_grad = np.empty_like(self._read[2].gains)
        kernels.write(self._read, self._summary, grad_parts, items_grad, rates, gains_grad)
        if self._fused_lookup.log_gains is not None:
            self._fused_lookup.log_gains.grad = torch.from_numpy(gains_grad)
