"""From the options and a sample of a log to the schema that reads it."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from leanrec.dataset.infer import leaks, roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.sample import Sample
from leanrec.dataset.scan import Scanned
from leanrec.errors import DataError, OptionError
from leanrec.features import names
from leanrec.features.cells import in_column
from leanrec.features.schema import Column, Role, Schema
from leanrec.io.sources import Source
from leanrec.objectives import Objective, infer_objective
from leanrec.options import DataOptions

_HISTORY_WORDS = {"history", "hist", "last", "prev", "previous", "past", "recent", "seq"}

_log = logging.getLogger(__name__)


def in_own_spelling(options: DataOptions, source: Source) -> DataOptions:
    """The options, with each column named as the data names it."""

    def respell(value: Any) -> Any:
        return tuple(map(respell, value)) if isinstance(value, tuple) else source.name(value)

    naming = "label weight group time categorical numeric list ignore history cross"
    given = {name: getattr(options, name) for name in naming.split()}
    return options.model_copy(update={k: respell(v) for k, v in given.items() if v})


def declared_roles(options: DataOptions, source: Source) -> dict[str, str]:
    """What the options, or else the file's header, say that each column is."""
    claims: dict[str, Sequence[str | None]] = {
        "the label": [options.label],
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


def _label_counts(
    objective: Objective, column: Scanned, labels: np.ndarray, training: np.ndarray
) -> LabelCounts:
    size = len(column.keys)
    if column.offsets is not None:
        return LabelCounts(np.bincount(column.codes, minlength=size), np.zeros(size), objective)
    codes = column.codes[training].astype(np.intp)
    sums = np.bincount(codes, labels[training], size)
    return LabelCounts(np.bincount(codes, minlength=size), sums, objective)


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
    sample: Sample, source: Source, options: DataOptions, objective: Objective, labels: np.ndarray
) -> list[Column]:
    described = []
    columns = sample.columns
    training = ~sample.given
    declared = declared_roles(options, source)
    needed = {name for pair in options.cross for name in pair}
    vouched = {*options.categorical, *options.numeric, *options.list, options.time}
    for history, target in options.history:
        if history not in vouched:
            with in_column(history):
                _check_history(columns[history], target)
                leaks.check_history(objective, columns[history], columns[target], labels, training)
    for name, column in columns.items():
        given: Any = declared.get(name)
        if given in ("the label", "the weight", "ignored"):
            continue
        if name in needed and column.offsets is not None:
            raise OptionError(f"--cross needs two single values, and {name!r} is a list.")
        label_counts = _label_counts(objective, column, labels, training)
        role: Role | None = given or (roles.of_time(column) if name == options.time else None)
        typed = roles.of_header(column, source.kinds.get(name))
        with in_column(name):
            feature = roles.describe(column, label_counts, role or typed, options)
            why = None if given else roles.useless(column, feature, label_counts, sample.share)
            if why and name not in needed:
                _log.info("Left out %r: %s.", name, why)
                continue
            if name not in vouched:
                leaks.check(column, feature, label_counts, labels, training)
        described.append(feature)
    if not described:
        raise DataError("No column is left to learn from. A log needs features beside its label.")
    whole = {column.name: column.whole for column in described}
    for history, target in options.history:
        whole[history] = whole[target] = whole[history] and whole[target]
    return [column.model_copy(update={"whole": whole[column.name]}) for column in described]


def infer_schema(sample: Sample, source: Source, options: DataOptions, continuous: bool) -> Schema:
    """The label, and the role and buckets of every feature."""
    column = sample.columns[str(options.label)]
    with in_column(column.name):
        objective = infer_objective(column.name, column.cells, options.positive)
        labels = objective.read(column.cells)[column.codes]
    training = labels[~sample.given]
    objective.check_varied(len(training), training.sum(), "training", "Check --label and the data.")
    return Schema(
        columns=tuple(_features(sample, source, options, objective, labels)),
        crosses=options.cross,
        histories=options.history,
        label=objective.label,
        continuous=continuous,
        header=source.supplied_header,
    )
