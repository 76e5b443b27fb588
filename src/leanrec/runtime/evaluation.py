"""Scoring labelled rows, and saying how good the scores are, in bounded memory."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import ids
from leanrec.features.cells import in_column
from leanrec.features.labels import Label
from leanrec.features.schema import Inputs, Schema
from leanrec.io.sources import Source
from leanrec.io.spill import Spilled, SpillFile
from leanrec.kernels.ids.hashing import mixed
from leanrec.objectives import Objective, objective_of
from leanrec.progress import progress
from leanrec.runtime.engine import Engine
from leanrec.runtime.novelty import warn_of_new_columns, watched_fields

EXACT_ROWS = 2_000_000
_GRID = 2.0**-14  # of raw outputs
_PART_BITS = 10
_ROW = np.dtype([("label", "f4"), ("raw", "f4"), ("weight", "f8"), ("group", "i8")])


class _Scores:
    """Past `EXACT_ROWS`, rows of one stratum and nearly one raw output become one weighted row.

    Groups need their own rows, so those go to a spill file, in parts that each hold whole groups.
    """

    def __init__(self, objective: Objective, grouped: bool) -> None:
        self._objective = objective
        self._grouped = grouped
        self._spill_file = SpillFile()
        self.count = 0
        self._merged = np.empty(0, _ROW)
        self._fresh = [np.empty(0, _ROW)]
        self._blocks: list[tuple[Spilled | np.ndarray, np.ndarray]] = []

    def add(self, rows: np.ndarray) -> None:
        if sum(map(len, self._fresh)) >= EXACT_ROWS:
            self._merge()
        self._fresh.append(rows)
        self.count += len(rows)

    def _merge(self) -> None:
        rows = np.concatenate(self._fresh)
        self._fresh = [self._merged[:0]]
        if self._grouped:
            parts = (mixed(rows["group"].copy()) >> np.uint64(64 - _PART_BITS)).astype(np.uint16)
            bounds = np.r_[0, np.bincount(parts, minlength=2**_PART_BITS).cumsum()]
            self._blocks.append((self._spill_file.put(rows[parts.argsort(kind="stable")]), bounds))
        rows = np.concatenate([self._merged, rows])
        strata = self._objective.stratum_count
        steps = np.rint(rows["raw"] / _GRID).astype(np.int64)
        cells = strata * steps + self._objective.strata(rows["label"])
        cells, places, counts = np.unique(cells, return_inverse=True, return_counts=True)
        self._merged = np.zeros(len(cells), _ROW)
        self._merged["label"] = np.bincount(places, rows["label"]) / counts
        self._merged["raw"] = cells // strata * _GRID
        self._merged["weight"] = np.bincount(places, rows["weight"])

    def rows(self) -> np.ndarray:
        """Once all have been added."""
        if len(self._merged):
            self._merge()
        return np.concatenate([self._merged, *self._fresh])

    def grouped_concordance(self) -> float | None:
        """After `rows`."""
        cuts = np.linspace(0, 2**_PART_BITS, len(self._blocks) + 1).astype(int).tolist()
        parts = (
            np.concatenate([rows[bounds[first] : bounds[last]] for rows, bounds in self._blocks])
            for first, last in pairwise(cuts)
        )
        found = [
            self._objective.concordances(rows["label"], rows["raw"], rows["weight"], rows["group"])
            for rows in (parts if self._blocks else [np.concatenate(self._fresh)])
            if len(rows)
        ]
        values, sizes = map(np.concatenate, zip(*found, strict=True))
        return float(np.average(values, weights=sizes)) if len(values) else None


class LabelledRows(NamedTuple):
    """A batch of rows to measure a model on."""

    inputs: Inputs
    labels: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None


def labelled_rows(
    schema: Schema,
    source: Source,
    label: str,
    weight: str | None,
    decimal: reading.Decimal | None,
    group: str | None = None,
) -> Iterator[LabelledRows]:
    """The source's rows. `decimal` is the mark of the columns `weight` and `group`."""
    names = [*schema.names, *filter(None, (label, group, weight))]
    for cells in source.filled_batches(names, [label]):
        weights = None
        groups = None
        with in_column(label):
            labels = objective_of(schema).read(cells[label])
        if group:
            with in_column(group):
                groups = ids.keys(cells[group], "number", whole=False, decimal=decimal)
        if weight:
            with in_column(weight):
                weights = reading.weights(cells[weight], decimal)
        yield LabelledRows(schema.read(cells), labels, weights, groups)


def evaluate(
    engine: Engine,
    schema: Schema,
    source: Source,
    label: Label,
    group: str | None,
    weight: str | None,
) -> dict[str, Any]:
    """The objective's metrics, GAUC by `group`, and each field's share of unseen IDs."""
    objective = objective_of(schema)
    scores = _Scores(objective, bool(group))
    unseen = np.zeros((2, len(schema.fields)), np.int64)
    with progress("Scoring") as advance:
        for batch in labelled_rows(schema, source, label.name, weight, schema.decimal, group):
            rows = np.empty(len(batch.labels), _ROW)
            rows["label"] = batch.labels
            rows["raw"] = engine.raw(batch.inputs, unseen)
            rows["weight"] = 1 if batch.weights is None else batch.weights
            rows["group"] = 0 if batch.groups is None else batch.groups
            scores.add(rows)
            advance(len(rows))
    if not scores.count:
        raise DataError(f"There are no rows in {source.where}.")
    warn_of_new_columns(schema, watched_fields(schema, engine.keyless_fields()), unseen)
    rows = scores.rows()
    with in_column(str(weight)):
        reading.mean_weight(rows["weight"])
    shares = (unseen[0] / np.maximum(unseen[1], 1)).tolist()
    fields = schema.fields[: len(shares) - len(schema.counters)] if unseen.any() else []
    return {
        **objective.metrics(rows["label"], rows["raw"], rows["weight"]),
        "rows": scores.count,
        "gauc": scores.grouped_concordance() if group else None,
        "unseen": {field.name: share for field, share in zip(fields, shares, strict=False)},
    }
