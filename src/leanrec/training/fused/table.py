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
from leanrec.kernels.forward.bags import pool_grads, pool_into
from leanrec.kernels.forward.sums import FieldRows, Summary, add_up, sum_buffers
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.kernels.train.basis import Basis
from leanrec.kernels.train.grads import GradParts, matrix_grads
from leanrec.kernels.train.table import Lookup, Table, TableRead, read_table, update_table
from leanrec.nn import Embedder, Rows
from leanrec.nn.layer import FusedLookup
from leanrec.ops.tensors import array
from leanrec.training.optimiser import RowAdagrad

_NONE = np.empty((0, 0), np.float32)
_NO_BASIS = Basis()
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
        self._shared = fused_lookup.shared and tables[fused_lookup.shared.vectors]
        anchor = fused_lookup.table.anchor
        self._old = array(anchor[0]) if anchor else _NONE
        self._scale = array(anchor[1]) if anchor else _NONE
        self._mask = _NONE.astype(bool) if fused_lookup.mask is None else array(fused_lookup.mask)
        changes = fused_lookup.log_gains, fused_lookup.mask, fused_lookup.s
        self._as_stored = not anchor and all(change is None for change in changes)

    @classmethod
    def of(cls, network: Network, tables: Mapping[Rows, RowAdagrad]) -> Self | None:
        """For a network on the CPU that can take this path."""
        embedder = network.embedder
        if not isinstance(embedder, Embedder) or network.keyed:
            return None
        fused_lookup = embedder.layer.fused_lookup()
        return cls(network.layout, fused_lookup, tables) if fused_lookup else None

    def _plan(self, rows: np.ndarray, starts: np.ndarray, count: int) -> TableRead:
        """The look-up of `rows`, into a matrix of `count` rows."""
        workspace = self._workspace
        fused_lookup = self._fused_lookup
        records, clock = self._table.records
        shape = count, records.shape[1] - 2
        table = s = Table(records, clock, workspace("weights", shape))
        offset = 0.0
        shrink_grads = _NONE
        if self._s and fused_lookup.offset is not None:
            s = Table(*self._s.records, workspace("s", shape))
            offset = fused_lookup.offset.item()
            shrink_grads = workspace("shrink", shape)
        gains = _NONE if fused_lookup.log_gains is None else np.exp(array(fused_lookup.log_gains))
        basis = _NO_BASIS
        if self._shared and fused_lookup.shared:
            vectors = self._shared.read_all()
            basis = fused_lookup.shared.lists._replace(
                vectors=vectors, grads=np.zeros_like(vectors)
            )
        how = Lookup(self._old, self._scale, offset, shrink_grads, self._mask, gains, basis)
        return TableRead(table, s, how, rows, starts)

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`ops.sums.summarise` of the batch's vectors."""
        workspace = self._workspace
        bounds = batch.starts[self._layout.first_fields]
        rows, own, inverse = distinct_arrays(batch.ids, bounds, workspace)
        index, vocabs, starts, lists = arrange(self._layout, batch, own, torch.from_numpy(inverse))
        self._lists = [(items.numpy(), ends.numpy()) for items, ends in lists.values()]
        self._read = self._plan(rows, own, starts[-1])
        weights = self._read.table.weights
        matrix = weights if self._as_stored else workspace("matrix", weights.shape)
        fields = self._fields = FieldRows(matrix, index.numpy(), vocabs, starts)
        sums, terms = sum_buffers(workspace, len(starts) - 1, batch.size, dim if pairwise else 0)
        if lists:
            read_table(self._read, fields, dim, sums[:0], terms[:0])
            for items, means in zip(self._lists, self._means(matrix, batch.size), strict=True):
                pool_into(matrix, *items, _EVEN, means)
            add_up(fields, dim, sums, terms)
        else:
            read_table(self._read, fields, dim, sums, terms)
        return Summary(fields, sums[0], terms[0])

    def _means(self, matrix: np.ndarray, size: int) -> np.ndarray:
        """`[lists, size, width]`: the end of the matrix, or of its gradient."""
        return matrix[len(matrix) - len(self._lists) * size :].reshape(len(self._lists), size, -1)

    def _item_grads(self, grad_parts: GradParts) -> np.ndarray:
        matrix_grad = self._workspace("matrix_grad", self._fields.matrix.shape)
        matrix_grads(self._fields, grad_parts, self._layout.vocabularies, matrix_grad)
        means_grad = self._means(matrix_grad, len(grad_parts.grads))
        shape = len(matrix_grad) - len(means_grad) * len(grad_parts.grads), matrix_grad.shape[1]
        parts = self._workspace("items", (len(means_grad), *shape))
        for own, grads, part in zip(self._lists, means_grad, parts, strict=True):
            pool_grads(*own, _EVEN, grads, part)
        return functools.reduce(np.add, parts)

    def write(self, grad_parts: GradParts) -> None:
        """Step the table, and leave the gains with their gradient."""
        items_grad = self._item_grads(grad_parts) if self._lists else _NONE
        rate = self._table.tick()
        s_rate = self._s.tick() if self._s else 0.0
        gains_grad = np.empty_like(self._read.how.gains)
        update_table(self._read, self._fields, grad_parts, items_grad, rate, s_rate, gains_grad)
        if self._shared:
            self._shared.step_all(self._read.how.basis.vectors, self._read.how.basis.grads)
        if self._fused_lookup.log_gains is not None:
            self._fused_lookup.log_gains.grad = torch.from_numpy(gains_grad)
