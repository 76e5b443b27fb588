"""Scoring labelled rows, and saying how good the scores are, in bounded memory."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import ids
from leanrec.features.cells import Cells, in_column
from leanrec.features.schema import Inputs, Schema
from leanrec.io.sources import Source
from leanrec.objectives import Binary, Multiclass, Objective, objective_of
from leanrec.objectives.inference import read_labels
from leanrec.objectives.metrics import reliability
from leanrec.progress import progress
from leanrec.runtime.drift import Shift, new_shares
from leanrec.runtime.engine import Engine
from leanrec.runtime.grouped_auc import GroupedAuc
from leanrec.runtime.novelty import warn_of_new_columns, watched_fields
from leanrec.runtime.slices import MOST_SLICES, Slicer

_SAMPLED_OUTPUTS = 1_000_000

_log = logging.getLogger(__name__)


class LabelledRows(NamedTuple):
    """A batch of rows to measure a model on."""

    inputs: Inputs
    labels: np.ndarray
    weights: np.ndarray | None
    cells: Cells


def needed_columns(schema: Schema, source: Source) -> list[str]:
    """The model's columns, less those of side tables that the rows do not bring."""
    joined = set(schema.joined)
    return [name for name in schema.names if name not in joined or source.has(name)]


def completed(schema: Schema, cells: Cells) -> Cells:
    """The cells, with no value in each column that they lack."""
    return dict.fromkeys(schema.names, pa.nulls(len(next(iter(cells.values()))))) | cells


def labelled_rows(
    schema: Schema,
    source: Source,
    weight: str | None,
    decimal: reading.Decimal | None,
    others: Sequence[str] = (),
    new_classes: bool = False,
) -> Iterator[LabelledRows]:
    """The source's rows. `decimal` is the mark of the column `weight`."""
    objective = objective_of(schema)
    for part in objective.parts:
        if new_classes and isinstance(part, Multiclass):
            part.new_class = -1
    labels = schema.label_names
    names = [*needed_columns(schema, source), *labels, *filter(None, [weight]), *others]
    for cells in source.filled_batches(names, labels if len(labels) == 1 else ()):
        weights = None
        if weight:
            with in_column(weight):
                weights = reading.weights(cells[weight], decimal)
        read = objective.joined(read_labels(objective, [cells[name] for name in labels]))
        yield LabelledRows(schema.read(completed(schema, cells)), read, weights, cells)


class _Measure:
    """The metrics of each label, over the rows that are added."""

    def __init__(self, objective: Objective, grouped: bool) -> None:
        self._objective = objective
        self._tallies = [part.tally() for part in objective.parts]
        self._aucs = [GroupedAuc() if grouped else None for _ in objective.parts]
        self.rows = 0

    def add(
        self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        self.rows += len(labels)
        every = zip(
            self._objective.known(labels, raw, weights), self._tallies, self._aucs, strict=True
        )
        for known, tally, aucs in every:
            own = known.labels, known.raw, weights[known.rows]
            tally.add(*own)
            if aucs and isinstance(known.objective, Binary):
                aucs.add(*own, groups[known.rows])

    def figures(self) -> dict[str, Any]:
        every = zip(self._objective.parts, self._tallies, self._aucs, strict=True)
        found = [
            tally.figures() | ({"gauc": aucs and aucs.figure()} if isinstance(part, Binary) else {})
            for part, tally, aucs in every
        ]
        return self._objective.grouped(found, rows=self.rows)


class _Sample:
    """Every n-th row, where n doubles as often as memory asks."""

    def __init__(self) -> None:
        self._parts: list[list[np.ndarray]] = []
        self._every = 1

    def add(self, *arrays: np.ndarray) -> None:
        self._parts.append([one[:: self._every] for one in arrays])
        if sum(part[1].size for part in self._parts) > _SAMPLED_OUTPUTS:
            self._parts = [[one[::2].copy() for one in self.arrays()]]
            self._every *= 2

    def arrays(self) -> list[np.ndarray]:
        return list(map(np.concatenate, zip(*self._parts, strict=True)))


class Evaluator:
    """`run` it once. `group` is the column for GAUC, and `slicer` cuts the rows for `by`."""

    def __init__(
        self, engine: Engine, schema: Schema, group: str | None, slicer: Slicer | None
    ) -> None:
        self._engine = engine
        self._schema = schema
        self._group = group
        self._slicer = slicer
        self._objective = objective_of(schema)
        self._whole = _Measure(self._objective, bool(group))
        self._slices: dict[str, _Measure] = {}
        self._sample = _Sample()
        self._unseen = np.zeros((2, len(schema.fields)), np.int64)
        self._shift = Shift(schema, engine.profile) if engine.profile else None

    def _add(self, batch: LabelledRows, weights: np.ndarray) -> None:
        raw = self._engine.raw(batch.inputs, self._unseen)
        groups = np.zeros(len(raw), np.int64)
        if self._group:
            with in_column(self._group):
                groups = ids.keys(batch.cells[self._group], "number", False, self._schema.decimal)
        arrays = batch.labels, raw, weights, groups
        self._whole.add(*arrays)
        self._sample.add(*arrays[:3])
        if self._shift:
            self._shift.add(self._engine.joined(batch.inputs))
        if not (slicer := self._slicer):
            return
        with in_column(slicer.name):
            for title, rows in slicer.slices(batch.cells[slicer.name]):
                if title not in self._slices:
                    self._slices[title] = _Measure(self._objective, bool(self._group))
                if len(self._slices) > MOST_SLICES:
                    raise DataError(f"it has over {MOST_SLICES:,} values, the limit for --by")
                self._slices[title].add(*(one[rows] for one in arrays))

    def _new_shares(self) -> dict[str, float]:
        schema = self._schema
        profile = self._engine.profile
        shares = new_shares(self._unseen, profile.pruned if profile else np.zeros(1)).tolist()
        fields = schema.fields[: len(shares) - len(schema.counters)] if self._unseen.any() else []
        pairs = zip(fields, shares, strict=False)
        return {field.name: share for field, share in pairs if not np.isnan(share)}

    def run(self, source: Source, weight: str | None) -> dict[str, Any]:
        """Each label's metrics, each column's drift, and the slices' metrics."""
        schema = self._schema
        slicer = self._slicer
        others = [name for name in (self._group, slicer and slicer.name) if name]
        total_weight = 0.0
        strangers = 0
        with progress("Scoring") as advance:
            for batch in labelled_rows(schema, source, weight, schema.decimal, others, True):
                weights = np.ones(len(batch.labels)) if batch.weights is None else batch.weights
                self._add(batch, weights)
                total_weight += weights.sum()
                columns = zip(schema.labels, self._objective.columns(batch.labels), strict=True)
                strangers += sum(int(np.sum(own < 0)) for label, own in columns if label.classes)
                advance(len(weights))
        if not self._whole.rows:
            raise DataError(f"There are no rows in {source.where}.")
        with in_column(str(weight)):
            reading.mean_weight(np.array([total_weight]))
        if strangers:
            _log.warning(
                "%s rows are of a class that the model lacks. They count against its accuracy, "
                "and are left out of its log loss.",
                f"{strangers:,}",
            )
        watched = watched_fields(schema, self._engine.keyless_fields())
        warn_of_new_columns(schema, watched, self._unseen)
        unseen = self._new_shares()
        result = self._whole.figures() | {"unseen": unseen}
        result["shift"] = self._shift.by_column(unseen) if self._shift else {}
        if slicer:
            titles = sorted(self._slices, key=slicer.order)
            result["by"] = {title: self._slices[title].figures() for title in titles}
        return result

    def reliabilities(self) -> list[list[list[float]]]:
        """After `run`: each label's predicted and actual means, by tenths of the predictions."""
        every = self._objective.known(*self._sample.arrays())
        return [
            reliability(*one.objective.pairs(one.labels, one.raw), one.weights) for one in every
        ]
