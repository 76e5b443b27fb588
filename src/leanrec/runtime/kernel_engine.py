"""Scoring with kernels alone, for a packed table or `dhe` under a backbone that is a simple sum.

A batch goes through the kernels a step at a time, on all threads. A few plain rows take two calls
that do the same arithmetic in the same order, so both ways give the same digits.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np

from leanrec.features.catalogue import ITEM
from leanrec.features.examples import Batch, Examples, Ragged
from leanrec.features.rows import PlainRows, RowReader
from leanrec.kernels.compiler.jit import OneSignature
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.data.batches import translate
from leanrec.kernels.forward import plain_rows
from leanrec.kernels.forward.head import NO_NUMBERS, Head, score
from leanrec.kernels.forward.joins import join_cells
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.head import kernel_head
from leanrec.modelfile.layers import has_kernels
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.join_plan import join_plan
from leanrec.runtime.rows import KeyVectors, list_means, packed_means

_BATCH = 32_768
_FEW_ROWS = 512


def field_plan(model: ModelFile) -> plain_rows.FieldPlan:
    """For the columns in the order in which a `RowReader` gives them."""
    schema = model.schema
    reader = RowReader(schema)
    sources_by_column: dict[str, tuple[Any, ...]] = {
        column.name: (at, 0, 0, 0, 0, 0) for at, column in enumerate(reader.ids)
    }
    edges: list[float] = []
    for at, column in enumerate(reader.numeric):
        span = column.span or (-np.inf, np.inf)
        sources_by_column[column.name] = -1, at, len(edges), len(edges) + len(column.edges), *span
        edges += column.edges
    fields = []
    sources: list[tuple[int, ...]] = []
    first_counter = len(schema.fields) - len(schema.counters)
    for at, (field, vocab) in enumerate(zip(schema.fields, schema.layout.vocabs, strict=True)):
        counter = max(at - first_counter, -1)
        fields.append((vocab, counter, len(sources), len(sources) + len(field.columns)))
        for ids, numbers, *ranges in map(sources_by_column.__getitem__, field.columns):
            sources.append((ids, numbers, field.part, *ranges))
    return plain_rows.FieldPlan(
        np.array(fields, plain_rows.FIELD),
        np.array(sources, plain_rows.SOURCE),
        np.array(edges, float),
        model.counters.levels if model.counters else np.empty(0, np.uint8),
    )


class KernelEngine(FileEngine):
    """It needs no PyTorch."""

    name = "kernel"

    def __init__(self, model: ModelFile, head: Head) -> None:
        super().__init__(model)
        self._head = head
        self._shaped = model.objective.shaped
        self._layout = model.schema.layout
        self._index = model.embedders[0].index
        self._of_keys = KeyVectors(model)
        self._table = None if model.side or self._of_keys.decoder else self._of_keys.table
        """Given if a key's row is all that its vector depends on."""
        self._indexes = self._index.tables, (model.counters or model.embedders[0]).index.tables
        self._joins = join_plan(model) if model.side_tables else None
        self._uncounted = np.zeros((2, len(self._layout.vocabs)), np.int64)
        self._table_rows = OneSignature(plain_rows.table_rows)
        self._score_rows = OneSignature(plain_rows.score_rows)

    @classmethod
    def of(cls, model: ModelFile) -> Self | None:
        """The engine, if it can run the model. Raises ValueError if the file is inconsistent."""
        if not has_kernels(model):
            return None
        head = kernel_head(model)
        return cls(model, head) if head else None

    def embed(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        side = None
        if self.model.catalogue and self.model.side:
            items = slice(starts[ITEM], starts[ITEM + 1])
            features = self.model.catalogue.features_of(keys[items])
            side = np.zeros((len(keys), self.model.width), np.float32)
            side[items] = packed_means(self.model.side, features)
        return self._of_keys(keys, starts, side)

    def _vectors(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The batch's distinct vectors, and each ID's place among them."""
        bounds = batch.starts[self._layout.first_fields]
        keys, starts, places = distinct_arrays(batch.ids, bounds, Workspace())
        if self._table is None:
            return self.embed(keys, starts), places
        # Most rare keys share an unseen row, so there are fewer distinct rows than keys.
        rows, _, shared = distinct_arrays(self._index.find(keys, starts), starts, Workspace())
        return self._table.read(rows), translate(shared, places)

    def _score(self, batch: Batch) -> np.ndarray:
        matrix, places = self._vectors(batch)
        if batch.offsets:  # the mean of each list is one more row of the matrix
            by_field = np.split(places, batch.starts[1:-1])
            parts = [matrix]
            for field, offsets in zip(self._layout.lists, batch.offsets, strict=True):
                means = list_means(matrix, Ragged(by_field[field], offsets))
                by_field[field] = sum(map(len, parts)) + np.arange(batch.size, dtype=np.int32)
                parts.append(means)
            matrix = np.concatenate(parts)
            places = np.concatenate(by_field)
        numbers = NO_NUMBERS if batch.numbers is None else batch.numbers
        out = np.empty((batch.size, len(self._head.terms)), np.float32)
        score(matrix, places.reshape(-1, batch.size), numbers, self._head, out)
        return out

    def raw_of_keys(self, examples: Examples) -> np.ndarray:
        parts = map(self._score, examples.batches(_BATCH))
        nothing = np.empty((0, len(self._head.terms)), np.float32)
        return self._shaped(np.concatenate([nothing, *parts]))

    @cached_property
    def _plan(self) -> plain_rows.FieldPlan:
        return field_plan(self.model)

    def raw_of_plain(
        self, rows: PlainRows, reader: RowReader, unseen: np.ndarray | None
    ) -> np.ndarray:
        if rows.size > _FEW_ROWS or self._table is None or self._layout.numbers:
            return super().raw_of_plain(rows, reader, unseen)
        if self._joins:
            plan, index = self._joins
            keys, ends, numbers = join_cells(None, *rows, plan, index.tables)
            rows = PlainRows(keys, ends, numbers, rows.size)
        counts = self._uncounted if unseen is None else np.zeros_like(self._uncounted)
        found, places, bounds = self._table_rows(
            *rows, self._plan, *self._indexes, self._index.starts, counts
        )
        if unseen is not None:
            unseen += counts
        vectors = self._table.read(found, alone=True)
        return self._shaped(self._score_rows(vectors, places, bounds, rows.size, self._head))
