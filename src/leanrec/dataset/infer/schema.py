"""From the options and a sample of a log to the schema that reads it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leanrec.dataset.infer import leaks, roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.sample import Sample
from leanrec.dataset.scan import Scanned
from leanrec.errors import DataError, OptionError
from leanrec.features import names
from leanrec.features.cells import in_column
from leanrec.features.labels import MAX_LABELS, Label
from leanrec.features.schema import Column, Role, Schema
from leanrec.io.sources import Source
from leanrec.objectives.inference import check_varied, infer_objective
from leanrec.options import DataOptions

_MOST_CONTRASTS = 8
_HISTORY_WORDS = {"history", "hist", "last", "prev", "previous", "past", "recent", "seq"}

_log = logging.getLogger(__name__)


def _labels(options: DataOptions, columns: Sequence[str]) -> tuple[str, ...]:
    """A comma parts two labels, unless it is in a column's own name."""
    whole = isinstance(options.label, str) and names.place_of(options.label, columns) is not None
    return (str(options.label),) if whole else options.labels


def in_own_spelling(options: DataOptions, columns: Sequence[str], where: str) -> DataOptions:
    """The options, with each column named as it is among the `columns`."""

    def respell(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(respell, value))
        return columns[names.locate(value, columns, where)]

    labels = respell(_labels(options, columns))
    if len(set(labels)) < len(labels) or len(labels) > MAX_LABELS:
        raise OptionError(f"--label takes up to {MAX_LABELS} columns, and each of them once.")
    objectives = []
    for column, equals, name in (one.rpartition("=") for one in options.objective):
        if equals and (column := respell(column)) not in labels:
            raise OptionError(f"--objective names {column!r}, which is not in --label.")
        objectives.append(column + equals + name)
    if len({one.rpartition("=")[0] for one in set(objectives)}) < len(set(objectives)):
        raise OptionError("--objective gives a label two objectives. Give each as COL=NAME.")
    naming = "weight group time categorical numeric list ignore history cross"
    given = {name: respell(value) for name in naming.split() if (value := getattr(options, name))}
    return options.model_copy(update=given | {"label": labels, "objective": tuple(objectives)})


def declared_roles(options: DataOptions, source: Source) -> dict[str, str]:
    """What the options, or else the file's header, say that each column is."""
    claims: dict[str, Sequence[str | None]] = {
        "the label": options.labels,
        "the weight": [options.weight],
        "categorical": [*options.categorical, *(target for _, target in options.history)],
        "numeric": options.numeric,
        "list": [*options.list, *(history for history, _ in options.history)],
        "ignored": options.ignore,
    }
    declared: dict[str, str] = {}
    for role, claimed in claims.items():
        for name in filter(None, claimed):
            if declared.setdefault(name, role) != role:
                raise OptionError(f"Column {name!r} cannot be both {declared[name]} and {role}.")
    for name in (name for pair in options.cross for name in pair):
        if declared.get(name, "numeric") not in ("categorical", "numeric"):
            raise OptionError(f"--cross needs two features, and {name!r} is {declared[name]}.")
    return {name: "list" for name, kind in source.kinds.items() if kind.endswith("seq")} | declared


class _Answers:
    """A sample's labels, as the yes/no questions by which its features are judged."""

    def __init__(self, sample: Sample, options: DataOptions, plain_numbers: bool) -> None:
        self._plain_numbers = plain_numbers
        self._training = ~sample.given
        self.labels: list[Label] = []
        self._contrasts: list[np.ndarray] = []
        self._guarded: list[tuple[np.ndarray, np.ndarray]] = []
        for name in options.labels:
            self._add(sample.columns[name], options)

    def _add(self, column: Scanned, options: DataOptions) -> None:
        counts = np.bincount(column.codes[self._training], minlength=len(column.keys))
        with in_column(column.name):
            objective = infer_objective(column.name, column.cells, counts, options)
            labels = objective.read(column.cells)[column.codes]
        known = self._training & ~np.isnan(labels)
        check_varied(objective, labels[known], "training", "Check --label and the data.")
        self.labels.append(objective.label)
        for answers in objective.contrasts(labels[known]):
            line = np.full(len(labels), answers.mean(), np.float32)
            line[known] = answers
            self._contrasts.append(line[self._training])
        if objective.label.positive:
            self._guarded.append((labels, known))

    def counts(self, column: Scanned) -> LabelCounts:
        found = _label_counts(column, self._training, self._contrasts[:_MOST_CONTRASTS])
        return replace(found, even_buckets=self._plain_numbers)

    def check(self, column: Scanned, feature: Column, counts: LabelCounts) -> None:
        """Refuse a column that gives a yes/no label away."""
        for labels, known in self._guarded:
            own = _label_counts(column, known, [labels[known]]) if len(self.labels) > 1 else counts
            leaks.check(column, feature, own, labels, known)

    def check_history(self, history: Scanned, target: Scanned) -> None:
        for labels, known in self._guarded:
            leaks.check_history(history, target, labels, known)


def _label_counts(column: Scanned, rows: np.ndarray, answers: list[np.ndarray]) -> LabelCounts:
    """Each of the `answers` is for the rows in the mask `rows`."""
    size = len(column.keys)
    if column.offsets is not None:
        return LabelCounts.unlabelled(np.bincount(column.codes, minlength=size))
    codes = column.codes[rows].astype(np.intp)
    sums = np.array([np.bincount(codes, line, size) for line in answers])
    return LabelCounts(np.bincount(codes, minlength=size), sums)


def _check_history(column: Scanned, target: str) -> None:
    """Refuse a column of single IDs of another kind, which sharing would mistake for targets."""
    assert column.offsets is not None
    own = set(names.words(column.name))
    related = _HISTORY_WORDS | (set(names.words(target)) - {"id"})
    if np.diff(column.offsets).max() < 2 and not own & related:
        raise DataError(
            f"it has one ID in each row, and --history takes a list of earlier values of "
            f"{target!r}, so its 7 would be read as {target} 7. Leave --history out or, if these "
            f"are such values, also give --list {column.name}"
        )


def _features(
    sample: Sample, source: Source, options: DataOptions, answers: _Answers, keys: Sequence[Column]
) -> list[Column]:
    described = []
    columns = sample.columns
    declared = declared_roles(options, source)
    needed = {name for pair in options.cross for name in pair}
    vouched = {*options.categorical, *options.numeric, *options.list, options.time}
    for history, target in options.history:
        if history not in vouched:
            with in_column(history):
                _check_history(columns[history], target)
                answers.check_history(columns[history], columns[target])
    for name, column in columns.items():
        given: Any = declared.get(name)
        if given in ("the label", "the weight", "ignored"):
            continue
        if key := next((key for key in keys if key.name == name), None):
            described.append(key)
            continue
        if name in needed and column.offsets is not None:
            raise OptionError(f"--cross needs two single values, and {name!r} is a list.")
        label_counts = answers.counts(column)
        role: Role | None = given or (roles.of_time(column) if name == options.time else None)
        typed = roles.of_header(column, source.kinds.get(name))
        with in_column(name):
            feature = roles.describe(column, label_counts, role or typed, options)
            why = None if given else roles.useless(column, feature, label_counts, sample.share)
            if why and name not in needed:
                _log.info("Left out %r: %s.", name, why)
                continue
            if name not in vouched:
                answers.check(column, feature, label_counts)
            if not given and roles.holds_objects(column):
                _log.warning(
                    "Column %r holds JSON objects, and each whole one is read as an ID. Give "
                    "their keys as columns of their own, or leave it out with --ignore.",
                    name,
                )
        described.append(feature)
    if not described:
        raise DataError("No column is left to learn from. A log needs features beside its label.")
    whole = {column.name: column.whole for column in described}
    for history, target in options.history:
        whole[history] = whole[target] = whole[history] and whole[target]
    return [column.model_copy(update={"whole": whole[column.name]}) for column in described]


def infer_schema(
    sample: Sample,
    source: Source,
    options: DataOptions,
    continuous: bool,
    keys: Sequence[Column],
    plain_numbers: bool,
) -> Schema:
    """The labels, and the role and buckets of every feature. The joins' `keys` are given."""
    answers = _Answers(sample, options, plain_numbers)
    return Schema(
        columns=tuple(_features(sample, source, options, answers, keys)),
        crosses=options.cross,
        histories=options.history,
        labels=tuple(answers.labels),
        continuous=continuous,
        header=source.supplied_header,
    )
