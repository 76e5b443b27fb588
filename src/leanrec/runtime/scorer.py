"""What every loaded model does: read raw rows and score them. It needs no PyTorch."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack, cast

import numpy as np
import pyarrow as pa

from leanrec.errors import OptionError, extra
from leanrec.features.cells import Cells
from leanrec.features.names import is_like_a_time, place_of
from leanrec.features.rows import RowReader
from leanrec.features.schema import Inputs, Schema
from leanrec.host.paging import Data
from leanrec.io.paths import check_output
from leanrec.io.scores import as_type
from leanrec.io.sources import Source
from leanrec.keywords import FileKeywords, spelled_out
from leanrec.objectives import objective_of
from leanrec.options import FileOptions, comma_separated
from leanrec.progress import progress
from leanrec.results import Evaluation
from leanrec.runtime.engine import Engine
from leanrec.runtime.evaluation import Evaluator, completed, needed_columns
from leanrec.runtime.novelty import SIZEABLE, NewColumns, warn_of_new_columns, watched_fields
from leanrec.runtime.slices import Slicer, as_time
from leanrec.storage import outputs
from leanrec.storage.atomic import replacing
from leanrec.stores import as_path


class Scorer:
    """Rows are a path (a file, a folder or a glob), a pandas, Polars or Arrow table, or a list of
    dicts. Methods that take rows also take `sep`, `encoding`, `names`, `decimal` and `date_order`.

    Any number of threads may call it at once.
    """

    def __init__(self, data: Data, schema: Schema, engine: Engine) -> None:
        self._data = data
        self._schema = schema
        self._objective = objective_of(schema)
        self._engine = engine
        self._watched = watched_fields(schema, engine.keyless_fields())

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (bytes(self._data),)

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

    @property
    def outputs(self) -> list[str]:
        """The name of each of `predict`'s outputs."""
        return list(self._objective.names)

    @property
    def labels(self) -> dict[str, str]:
        """The columns that it predicts, and the objective of each."""
        return {label.name: label.objective for label in self._schema.labels}

    @property
    def pruned(self) -> np.ndarray:
        """For each of the `fields`: the share of its training IDs that have no row of their own."""
        profile = self._engine.profile
        return profile.pruned if profile else np.zeros(len(self.fields))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file. If that fails, a file already at `path` stays as it was."""
        with replacing(path) as stream:
            stream.write(self._data)

    def _needed(self, source: Source) -> list[str]:
        return needed_columns(self._schema, source)

    def _complete(self, cells: Cells) -> Cells:
        return completed(self._schema, cells)

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._schema)

    def _source(
        self, rows: Any, others: Sequence[str], dialect: FileOptions, commas: Sequence[str]
    ) -> Source:
        schema = self._schema
        label = next(iter(schema.label_names), None)
        return Source(rows, [*schema.names, *others], dialect, label, schema.header, commas=commas)

    def _inputs(
        self, rows: Any, kept: list[str], dialect: FileOptions
    ) -> Iterator[tuple[list[pa.Array], Inputs]]:
        """The columns `kept`, and the model's inputs."""
        schema = self._schema.written_as(dialect)
        source = self._source(rows, kept, dialect, schema.commas_with())
        types = {name: source.common_type(name) for name in kept}
        with progress("Scoring") as advance:
            for cells in source.batches([*self._needed(source), *kept]):
                columns = [as_type(cells[name], types[name] or cells[name].type) for name in kept]
                yield columns, schema.read(self._complete(cells))
                advance(len(next(iter(cells.values()))))

    def _batches(
        self, rows: Any, kept: list[str], dialect: FileOptions, unseen: np.ndarray | None
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """The columns `kept` and the scores. Unless the caller counts unseen IDs, this does."""
        watch = NewColumns(self._schema, self._watched, self._engine.raw)
        for columns, inputs in self._inputs(rows, kept, dialect):
            raw = watch.raw(inputs) if unseen is None else self._engine.raw(inputs, unseen)
            yield columns, self._objective.predict(raw)
        warn_of_new_columns(self._schema, self._watched, watch.unseen)

    @staticmethod
    def _kept(keep: Sequence[str] | str, written: Sequence[str]) -> list[str]:
        kept = list(dict.fromkeys(comma_separated(keep)))
        if taken := [name for name in kept if name in written]:
            raise OptionError(f"A column called {taken[0]!r} cannot be kept beside the scores.")
        return kept

    @property
    def score_columns(self) -> list[str]:
        """What `score_batches` gives: the `outputs`, and the likeliest of each label's classes."""
        return list(self.columns_of(np.empty((0, self._objective.outputs))))

    def columns_of(self, scores: np.ndarray) -> dict[str, Any]:
        """The `score_columns`, from what `predict` gave."""
        objective = self._objective
        by_output = scores.reshape(-1, objective.outputs).T
        columns: dict[str, Any] = {}
        for part, link in zip(objective.parts, objective.links, strict=True):
            run = slice(link["first"], link["end"])
            if classes := part.label.classes:
                name = f"prediction_{part.label.name}" if len(objective.parts) > 1 else "prediction"
                columns[name] = np.array(classes, object)[by_output[run].argmax(0)]
            columns.update(zip(objective.names[run], by_output[run], strict=True))
        return columns

    @spelled_out
    def score_batches(
        self, rows: Any, keep: Sequence[str] | str = (), **file_options: Unpack[FileKeywords]
    ) -> Iterator[pa.RecordBatch]:
        """The columns `keep` and the `score_columns` in batches, for more than memory holds."""
        kept = self._kept(keep, self.score_columns)
        for columns, scores in self._batches(rows, kept, FileOptions.parse(**file_options), None):
            found = self.columns_of(scores)
            yield pa.record_batch([*columns, *found.values()], [*kept, *found])

    @spelled_out
    def predict(
        self, rows: Any, *, unseen: np.ndarray | None = None, **file_options: Unpack[FileKeywords]
    ) -> np.ndarray:
        """Each row's prediction, in order, as float64: `[rows]`, or `[rows, outputs]` for several.

        That is a class's probability, or a number in its label's units.

        For monitoring, `unseen` is an int64 `[2, len(fields)]` array. Each field's IDs that have no
        row of their own, or numbers outside the range of training, are added to its first line,
        and all of them to the second. Without it, a warning is logged if many rows have not one
        known ID in some column.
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
        nothing = self._objective.shaped(np.empty((0, self._objective.outputs)))
        return np.concatenate([nothing, *(scores for _, scores in batches)])

    @spelled_out
    def evaluate(
        self,
        rows: Any,
        group: str | None = None,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        by: str | None = None,
        out: str | os.PathLike[str] | None = None,
        **file_options: Unpack[FileKeywords],
    ) -> Evaluation:
        """Quality and drift on labelled rows, also for each value of the column `by`.

        `label` is needed only if the labels have other names here. `out` is an HTML page to write.
        """
        dialect = FileOptions.parse(**file_options)
        if not self._schema.labels:
            raise OptionError("The export of a model of events only scores. Use the model file.")
        if out:
            check_output(as_path(out), rows)
            outputs.check_replaces(out, outputs.PAGE)
            with extra("report"):
                from leanrec.pages.quality import render
        schema = _with_labels(self._schema.written_as(dialect), label)
        named = [name for name in (*schema.label_names, group, weight, by) if name]
        source = self._source(rows, named, dialect, schema.commas_with(weight))
        by = by or (_clock(schema, source) if out else None)
        slicer = None
        if by:
            place = place_of(source.name(by), schema.names)
            slicer = Slicer(by, None if place is None else schema.columns[place], dialect)
        evaluator = Evaluator(self._engine, schema, group, slicer)
        result = evaluator.run(source, weight)
        if out:
            details = evaluator.reliabilities(), self._engine.importance()
            page = render(schema, result, *details, by, bool(slicer and slicer.by_day))
            with replacing(out) as stream:
                stream.write(page.encode())
        return cast(Evaluation, result)


def _with_labels(schema: Schema, label: str | Sequence[str] | None) -> Schema:
    """The schema, for rows whose labels have these names."""
    if not label:
        return schema
    names = (
        [label] if isinstance(label, str) and len(schema.labels) == 1 else comma_separated(label)
    )
    if len(names) != len(schema.labels):
        raise OptionError(f"--label must name each of these: {', '.join(schema.label_names)}.")
    pairs = zip(schema.labels, names, strict=True)
    return schema.changed(labels=[one.model_copy(update={"name": name}) for one, name in pairs])


def _clock(schema: Schema, source: Source) -> str | None:
    """A column by which to show quality over time."""
    timed = [column.name for column in schema.columns if column.role == "time"]
    names = [name for name in timed if name not in schema.joined]
    others = [name for name in source.names if is_like_a_time(name)]
    if not names and others and (first := next(source.first_batches(others), None)):
        names = [name for name in others if as_time(name, first[name], FileOptions())]
    return next(iter(names), None)
