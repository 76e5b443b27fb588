"""The step of a network whose IDs read one table, with that table kept out of autograd."""

import functools
from collections.abc import Mapping

import numpy as np
import torch

from leanrec.backbones.fields import arrange
from leanrec.features.examples import Batch, Layout
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.bags import pool_grads, pool_into
from leanrec.kernels.forward.sums import FieldRows, Summary, add_up, sum_buffers
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.kernels.train.basis import Basis
from leanrec.kernels.train.grads import GradParts, matrix_grads
from leanrec.kernels.train.table import Lookup, Table, TableRead, read_table, update_table
from leanrec.nn import Rows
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

    def _distinct(self, batch: Batch, workspace: Workspace) -> tuple[np.ndarray, ...]:
        return distinct_arrays(batch.ids, batch.starts[self._layout.first_fields], workspace)

    def _arranged(
        self, batch: Batch, own: np.ndarray, inverse: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The `FieldRows` but for their matrix, from what `_distinct` gives beside the IDs."""
        index, vocabs, starts, lists = arrange(self._layout, batch, own, torch.from_numpy(inverse))
        self._lists = [(items.numpy(), ends.numpy()) for items, ends in lists.values()]
        return index.numpy(), vocabs, starts

    def _matrix(self) -> np.ndarray:
        """Where the planned look-up is to leave its vectors."""
        weights = self._read.table.weights
        return weights if self._as_stored else self._workspace("matrix", weights.shape)

    def _sum_buffers(self, size: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
        return sum_buffers(self._workspace, len(self._fields.starts) - 1, size, dim)

    def _add_up(self, dim: int, sums: np.ndarray, terms: np.ndarray) -> None:
        """Pool the lists of a matrix that has been read, and then add it up."""
        matrix = self._fields.matrix
        means = self._means(matrix, terms.shape[-1]) if self._lists else ()
        for items, own in zip(self._lists, means, strict=True):
            pool_into(matrix, *items, _EVEN, own)
        add_up(self._fields, dim, sums, terms)

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        """`ops.sums.summarise` of the batch's vectors."""
        rows, own, inverse = self._distinct(batch, self._workspace)
        index, vocabs, starts = self._arranged(batch, own, inverse)
        self._read = self._plan(rows, own, starts[-1])
        fields = self._fields = FieldRows(self._matrix(), index, vocabs, starts)
        sums, terms = self._sum_buffers(batch.size, dim if pairwise else 0)
        if self._lists:
            read_table(self._read, fields, dim, sums[:0], terms[:0])
            self._add_up(dim, sums, terms)
        else:
            read_table(self._read, fields, dim, sums, terms)
        return Summary(fields, sums[0], terms[0])

    def _means(self, matrix: np.ndarray, size: int) -> np.ndarray:
        """`[lists, size, width]`: the end of the matrix, or of its gradient."""
        return matrix[len(matrix) - len(self._lists) * size :].reshape(len(self._lists), size, -1)

    def _item_grads(self, matrix_grad: np.ndarray, size: int) -> np.ndarray:
        """What the lists' means, at the end of the matrix, pass on to their items."""
        means_grad = self._means(matrix_grad, size)
        shape = len(matrix_grad) - len(means_grad) * size, matrix_grad.shape[1]
        parts = self._workspace("items", (len(means_grad), *shape))
        for own, grads, part in zip(self._lists, means_grad, parts, strict=True):
            pool_grads(*own, _EVEN, grads, part)
        return functools.reduce(np.add, parts)

    def write(self, grad_parts: GradParts) -> None:
        """Step the table, and leave the gains with their gradient."""
        items_grad = _NONE
        if self._lists:
            matrix_grad = self._workspace("matrix_grad", self._fields.matrix.shape)
            matrix_grads(self._fields, grad_parts, self._layout.vocabularies, matrix_grad)
            items_grad = self._item_grads(matrix_grad, len(grad_parts.grads))
        self._update(self._fields, grad_parts, items_grad)

    def _sum_over_ranks(self, *grads: np.ndarray) -> None:
        """One process has the whole gradients of the weights that rows share."""

    def _update(self, fields: FieldRows, grad_parts: GradParts, other_grads: np.ndarray) -> None:
        """Step the rows by their gradient as `fields`, and any `other_grads` that they have."""
        rate = self._table.tick()
        s_rate = self._s.tick() if self._s else 0.0
        gains_grad = np.empty_like(self._read.how.gains)
        basis = self._read.how.basis
        update_table(self._read, fields, grad_parts, other_grads, rate, s_rate, gains_grad)
        self._sum_over_ranks(gains_grad, basis.grads)
        if self._shared:
            self._shared.step_all(basis.vectors, basis.grads)
        if self._fused_lookup.log_gains is not None:
            self._fused_lookup.log_gains.grad = torch.from_numpy(gains_grad)
