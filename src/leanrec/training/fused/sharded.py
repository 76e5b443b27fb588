"""The fused step of a table that is sharded over the ranks.

The kernels are those of one process, cut in two: a row's owner reads and updates it, and the rank
that has the examples adds up the vectors and their gradients.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from leanrec.distributed.sharding import ShardIndex, ShardLookup
from leanrec.features.examples import Batch, Layout
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.sums import FieldRows, Summary
from leanrec.kernels.train.grads import GradParts, matrix_grads
from leanrec.kernels.train.table import read_table
from leanrec.nn import Rows
from leanrec.nn.layer import FusedLookup
from leanrec.training.fused.table import FusedTableStep
from leanrec.training.optimiser import RowAdagrad

_NO_FIELDS = np.empty((0, 0), np.int32), np.empty(0, np.int64)


class _Asked(NamedTuple):
    """A batch whose distinct IDs are with their owners."""

    lookup: ShardLookup
    starts: np.ndarray
    inverse: np.ndarray


class ShardedTableStep(FusedTableStep):
    """Every rank calls `read` and `write` in turn."""

    def __init__(
        self,
        layout: Layout,
        fused_lookup: FusedLookup,
        tables: Mapping[Rows, RowAdagrad],
        index: ShardIndex,
    ) -> None:
        super().__init__(layout, fused_lookup, tables)
        self._index = index
        self._next: _Asked | None = None

    def _asked(self, batch: Batch) -> _Asked:
        ids, starts, inverse = self._distinct(batch, self._workspace)
        return _Asked(ShardLookup(self._index.world, ids), starts, inverse)

    @contextmanager
    def asking_ahead(self, batch: Batch | None) -> Iterator[None]:
        """During the block, which must not use the ranks, send the IDs of the next to be read."""
        if batch is None:
            yield
            return
        ids, starts, inverse = self._distinct(batch, Workspace())
        with ThreadPoolExecutor(1) as sender:
            lookup = sender.submit(ShardLookup, self._index.world, ids)
            yield
        self._next = _Asked(lookup.result(), starts, inverse)

    def read(self, batch: Batch, dim: int, pairwise: bool) -> Summary:
        asked = self._next or self._asked(batch)
        self._next = None
        index, vocabs, starts = self._arranged(batch, asked.starts, asked.inverse)
        self._lookup = asked.lookup
        rows = self._lookup.rows
        own = np.asarray(np.searchsorted(rows, self._index.starts))
        self._read = self._plan(rows, own, len(rows))
        self._served = FieldRows(self._matrix(), *_NO_FIELDS, own)
        matrix = self._workspace("returned", (starts[-1], self._served.matrix.shape[1]))
        self._fields = FieldRows(matrix, index, vocabs, starts)
        sums, terms = self._sum_buffers(batch.size, dim if pairwise else 0)
        read_table(self._read, self._served, dim, sums[:0], terms[:0])
        self._lookup.vectors(self._served.matrix, matrix[: asked.starts[-1]])
        self._add_up(dim, sums, terms)
        return Summary(self._fields, sums[0], terms[0])

    def write(self, grad_parts: GradParts) -> None:
        fields = self._fields
        grads = self._workspace("returned_grad", fields.matrix.shape)
        matrix_grads(fields, grad_parts, 0, grads)
        vector_grads = grads[: fields.starts[self._layout.vocabularies]]
        if self._lists:
            vector_grads += self._item_grads(grads, len(grad_parts.grads))
        no_parts = GradParts(grad_parts.dim, grad_parts.sums, grad_parts.grads, grad_parts.times)
        self._update(self._served, no_parts, self._lookup.grads(vector_grads))

    def _sum_over_ranks(self, *grads: np.ndarray) -> None:
        if any(grad.size for grad in grads):
            flat = np.concatenate([grad.ravel() for grad in grads])
            self._index.world.start_all_reduce(flat)()
            ends = np.cumsum([grad.size for grad in grads])
            for grad, total in zip(grads, np.split(flat, ends[:-1]), strict=True):
                grad[:] = total.reshape(grad.shape)
