"""What every loaded model does: read raw rows and score them. It needs no PyTorch."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack, cast

import numpy as np
import pyarrow as pa

from leanrec.errors import OptionError
from leanrec.features.cells import Cells
from leanrec.features.rows import RowReader
from leanrec.features.schema import Schema
from leanrec.io.scores import as_type
from leanrec.io.sources import Source
from leanrec.keywords import FileKeywords, spelled_out
from leanrec.objectives import objective_of
from leanrec.options import FileOptions, comma_separated
from leanrec.progress import progress
from leanrec.results import Evaluation
from leanrec.runtime.engine import Engine
from leanrec.runtime.evaluation import evaluate
from leanrec.runtime.novelty import SIZEABLE, NewColumns, warn_of_new_columns, watched_fields
from leanrec.storage.atomic import replacing


class Scorer:
    """Rows are a path (a file, a folder or a glob), a pandas, Polars or Arrow table, or a list of
    dicts. Methods that take rows also take `sep`, `encoding`, `names`, `decimal` and `date_order`.

    Any number of threads may call it at once.
    """

    def __init__(self, data: bytes, schema: Schema, engine: Engine) -> None:
        self._data = data
        self._schema = schema
        self._objective = objective_of(schema)
        self._engine = engine
        self._watched = watched_fields(schema, engine.keyless_fields())

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self._data,)

    @property
    def nbytes(self) -> int:
        """The size of its file."""
        return len(self._data)

    @property
    def roles(self) -> dict[str, str]:
        """The columns that it reads, and the role of each."""
        return {column.name: column.role for column in self._schema.columns}

    @cached_property
    def fields(self) -> list[str]:
        """The inputs of its network: columns, parts of times, crosses and counters."""
        return [field.name for field in self._schema.fields]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file. If that fails, a file already at `path` stays as it was."""
        with replacing(path) as stream:
            stream.write(self._data)

    def _needed(self, source: Source) -> list[str]:
        return self._schema.names

    def _complete(self, cells: Cells) -> Cells:
        return cells

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._schema)

    def _source(
        self, rows: Any, others: Sequence[str], dialect: FileOptions, commas: Sequence[str]
    ) -> Source:
        schema = self._schema
        label = schema.label.name if schema.label else None
        return Source(rows, [*schema.names, *others], dialect, label, schema.header, commas=commas)

    def _batches(
        self, rows: Any, kept: list[str], dialect: FileOptions, unseen: np.ndarray | None
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """The columns `kept` and the scores. Unless the caller counts unseen IDs, this does."""
        schema = self._schema.written_as(dialect)
        source = self._source(rows, kept, dialect, schema.commas_with())
        types = {name: source.common_type(name) for name in kept}
        watch = NewColumns(schema, self._watched, self._engine.raw)
        with progress("Scoring") as advance:
            for cells in source.batches([*self._needed(source), *kept]):
                inputs = schema.read(self._complete(cells))
                raw = watch.raw(inputs) if unseen is None else self._engine.raw(inputs, unseen)
                columns = [as_type(cells[name], types[name] or cells[name].type) for name in kept]
                yield columns, self._objective.predict(raw)
                advance(len(raw))
        warn_of_new_columns(schema, self._watched, watch.unseen)

    @spelled_out
    def score_batches(
        self, rows: Any, keep: Sequence[str] | str = (), **file_options: Unpack[FileKeywords]
    ) -> Iterator[pa.RecordBatch]:
        """The columns `keep` and then `score`, batch by batch, for more rows than memory holds."""
        kept = list(dict.fromkeys(comma_separated(keep)))
        if "score" in kept:
            raise OptionError("A column called 'score' cannot be kept beside the scores.")
        for columns, scores in self._batches(rows, kept, FileOptions.parse(**file_options), None):
            yield pa.record_batch([*columns, scores], [*kept, "score"])

    @spelled_out
    def predict(
        self, rows: Any, *, unseen: np.ndarray | None = None, **file_options: Unpack[FileKeywords]
    ) -> np.ndarray:
        """The probability of the positive class for each row, in order, as float64.

        For monitoring, `unseen` is an int64 `[2, len(fields)]` array. Each field's IDs that have no
        row of their own are added to its first line, and all its IDs to the second. Without it,
        a warning is logged if many rows have not one known ID in some column.
        """
        if unseen is not None and (unseen.shape, unseen.dtype) != ((2, len(self.fields)), np.int64):
            raise OptionError(f"unseen must be an int64 array of shape (2, {len(self.fields)}).")
        if not file_options and (plain := self._reader.read(rows)):
            if unseen is not None or plain.size < SIZEABLE:
                return self._objective.predict(
                    self._engine.raw_of_plain(plain, self._reader, unseen)
                )
            counts = np.zeros((2, len(self.fields)), np.int64)
            raw = self._engine.raw_of_plain(plain, self._reader, counts)
            warn_of_new_columns(self._schema, self._watched, counts)
            return self._objective.predict(raw)
        batches = self._batches(rows, [], FileOptions.parse(**file_options), unseen)
        return np.concatenate([np.empty(0), *(scores for _, scores in batches)])

    @spelled_out
    def evaluate(
        self,
        rows: Any,
        group: str | None = None,
        *,
        label: str | None = None,
        weight: str | None = None,
        **file_options: Unpack[FileKeywords],
    ) -> Evaluation:
        """Quality on labelled rows. `label` is needed only if that column has another name here."""
        dialect = FileOptions.parse(**file_options)
        known = self._schema.label
        if known is None:
            raise OptionError("The export of a model of events only scores. Use the model file.")
        known = known.model_copy(update={"name": label or known.name})
        schema = self._schema.written_as(dialect)
        named = [name for name in (known.name, group, weight) if name]
        source = self._source(rows, named, dialect, schema.commas_with(weight))
        return cast(Evaluation, evaluate(self._engine, schema, source, known, group, weight))
