"""From a raw log to training and validation examples."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from leanrec.data import cells as reading
from leanrec.data import holdout, roles, times
from leanrec.data.catalogue import Catalogue
from leanrec.data.dictionary import Dictionary
from leanrec.data.examples import Examples, Ragged
from leanrec.data.labels import Label
from leanrec.data.scan import Scanned, scan
from leanrec.data.schema import MAX_COLUMNS, Column, Role, Schema
from leanrec.data.sources import Source, in_column
from leanrec.errors import DataError, OptionError
from leanrec.kernels.hashing import crossed
from leanrec.kernels.tally import Tally
from leanrec.options import DataOptions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A log that is ready to train on. The examples' IDs are codes of the dictionary."""

    schema: Schema
    dictionary: Dictionary
    train: Examples
    valid: Examples
    catalogue: Catalogue | None = None
    """For a log of events: the users and items."""
    redraw: Callable[[np.random.Generator], Examples] | None = None
    """For a log of events: `train` again, with new negatives."""


def _in_own_spelling(options: DataOptions, source: Source) -> DataOptions:
    """The options, with each column named as the data names it."""

    def respell(value: Any) -> Any:
        return tuple(map(respell, value)) if isinstance(value, tuple) else source.name(value)

    naming = "label weight group time categorical numeric list ignore history cross"
    given = {name: getattr(options, name) for name in naming.split()}
    return options.model_copy(update={k: respell(v) for k, v in given.items() if v})


def _declared_roles(options: DataOptions) -> dict[str, str]:
    """What the options say that each column is."""
    claims: dict[str, Sequence[str | None]] = {
        "the label": [options.label],
        "the weight": [options.weight],
        "categorical": [*options.categorical, *(target for _, target in options.history)],
        "numeric": options.numeric,
        "list": [*options.list, *(history for history, _ in options.history)],
        "ignored": options.ignore,
    }
    declared: dict[str, str] = {}
    for role, names in claims.items():
        for name in filter(None, names):
            if declared.setdefault(name, role) != role:
                raise OptionError(f"Column {name!r} cannot be both {declared[name]} and {role}.")
    for name in (name for pair in options.cross for name in pair):
        if declared.get(name, "numeric") not in ("categorical", "numeric"):
            raise OptionError(f"--cross needs two features, and {name!r} is {declared[name]}.")
    return declared


def _evidence(column: Scanned, classes: np.ndarray, training: np.ndarray) -> roles.Evidence:
    size = len(column.keys)
    if column.offsets is not None:
        return roles.Evidence(np.bincount(column.codes, minlength=size), np.zeros(size))
    both = np.bincount(2 * column.codes[training] + (classes[training] > 0), minlength=2 * size)
    return roles.Evidence(both[::2] + both[1::2], both[1::2])


def _describe(
    columns: dict[str, Scanned],
    declared: dict[str, str],
    options: DataOptions,
    classes: np.ndarray,
    training: np.ndarray,
) -> list[Column]:
    """The feature columns."""
    described = []
    needed = {name for pair in options.cross for name in pair}
    for name, column in columns.items():
        given: Any = declared.get(name)
        if given in ("the label", "the weight", "ignored"):
            continue
        if name in needed and column.offsets is not None:
            raise OptionError(f"--cross needs two single values, and {name!r} is a list.")
        evidence = _evidence(column, classes, training)
        role: Role | None = given or (_time_role(column) if name == options.time else None)
        with in_column(name):
            feature = roles.describe(column, evidence, role, options)
        if not given and name not in needed and (why := roles.useless(column, feature, evidence)):
            _log.info("Left out %r: %s.", name, why)
        else:
            described.append(feature)
    if not described:
        raise DataError("No column is left to learn from. A log needs features beside its label.")
    whole = {column.name: column.whole for column in described}
    for history, target in options.history:
        whole[history] = whole[target] = whole[history] and whole[target]
    return [column.model_copy(update={"whole": whole[column.name]}) for column in described]


def _time_role(column: Scanned) -> Role:
    """Small numbers put rows in order, but have no hour or weekday."""
    small = times.are_numbers(column.cells) and not np.nanmax(times.order(column.cells, None)) > 5e8
    return "numeric" if small else "time"


def _hold_out(
    columns: dict[str, Scanned], features: list[Column], options: DataOptions, classes: np.ndarray
) -> np.ndarray:
    """A mask of validation rows that cannot leak into training."""
    timed = (columns[feature.name] for feature in features if feature.role == "time")
    found = [
        column.name for column in timed if reading.blank(column.cells)[column.codes].mean() < 0.01
    ]
    if options.group:
        column = columns[options.group]
        held = holdout.by_group(
            reading.keys(column.cells, True)[column.codes], column.name, options.seed
        )
        rule = f"whole groups of {column.name!r}"
    elif name := options.time or next(iter(found), None):
        with in_column(name):
            moments = times.order(columns[name].cells, options.day_first)
        held, rule = holdout.latest(moments[columns[name].codes], name), f"the latest by {name!r}"
    elif options.history:
        raise OptionError(
            "With --history, a random split leaks: later histories hold the held-out targets. "
            "Give --valid, --group (such as the user) or --time."
        )
    else:
        held, rule = holdout.at_random(classes, options.seed), "at random"
    _log.info(
        "Held out %s of %s rows for validation: %s.", f"{held.sum():,}", f"{len(held):,}", rule
    )
    return held


def _number(schema: Schema, columns: dict[str, Scanned]) -> tuple[Dictionary, list[Any]]:
    """A dictionary without counts, and each field's codes in it."""
    parts = {}
    for feature in schema.columns:
        scanned = columns[feature.name]
        with in_column(feature.name):
            as_scanned = feature.role in ("categorical", "list") and not feature.whole
            parts[feature.name] = [scanned.keys] if as_scanned else feature.keys(scanned.cells)
    features = {feature.name: feature for feature in schema.columns}
    keys, hashed, fields, start = [], [], [], 0
    for group in schema.vocabularies:
        tally, text = Tally(), False
        for field in group:
            column = columns[field.columns[0]]
            if len(field.columns) == 2:
                pair = (parts[name][0][columns[name].codes] for name in field.columns)
                codes, text = tally.add(crossed(*pair))[0] + start, True
            else:
                codes = (tally.add(parts[column.name][field.part])[0] + start)[column.codes]
                feature = features[column.name]
                text |= feature.role in ("categorical", "list") and (
                    not feature.whole or (pc.max(pc.binary_length(column.cells)).as_py() or 0) > 19
                )
            fields.append(codes if column.offsets is None else Ragged(codes, column.offsets))
        keys.append(tally.keys())
        hashed.append(text)
        start += len(keys[-1])
    starts = np.cumsum([0, *map(len, keys)])
    return Dictionary(np.concatenate(keys), np.zeros(start), starts, hashed), fields


def _check_classes(classes: np.ndarray, rows: str, mend: str) -> None:
    if not 0 < classes.sum() < len(classes):
        raise DataError(f"The {rows} rows do not hold both of the label's classes. {mend}")


def read_corpus(
    data: Any, options: DataOptions, advance: Callable[[int], None], continuous: bool = False
) -> Corpus:
    """Read a labelled log. `advance` is told of each batch of rows."""
    source, valid = Source(data, options.named(), options), options.valid
    if not source.names:
        raise DataError(f"There are no rows in {source.where}.")
    options = _in_own_spelling(options, source)
    declared = _declared_roles(options)
    splitting = (options.group, options.time) if valid is None else ()
    names = [
        name
        for name in source.names
        if name.strip() and (declared.get(name) != "ignored" or name in splitting)
    ]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"There are {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    sources = [source] if valid is None else [source, Source(valid, names, options)]
    lists = {name for name, role in declared.items() if role == "list"}
    singles = {*declared, *filter(None, splitting)} - lists
    columns, sizes = scan(sources, names, [str(options.label)], lists, singles, advance)

    column = columns[str(options.label)]
    with in_column(column.name):
        label = Label.infer(column.name, column.cells, options.positive)
        classes = label.read(column.cells)[column.codes]
    held = np.arange(len(classes)) >= sizes[0]
    _check_classes(classes[~held], "training", "Check --label and the data.")
    features = _describe(columns, declared, options, classes, ~held)
    if valid is None:
        held = _hold_out(columns, features, options, classes)
    _check_classes(classes[~held], "training", "Give more rows, or --valid.")
    _check_classes(classes[held], "validation", "Give more rows, or other rows as --valid.")
    weights = None
    if options.weight:
        column = columns[options.weight]
        with in_column(column.name):
            weights = reading.as_weights(
                reading.numbers(column.cells, options.decimal)[column.codes]
            )

    schema = Schema(
        columns=tuple(features),
        crosses=options.cross,
        histories=options.history,
        label=label,
        continuous=continuous,
    )
    dictionary, fields = _number(schema, columns)
    numbers = [
        feature.continuous(columns[feature.name].cells)[columns[feature.name].codes]
        for feature in schema.continuous_columns
    ]
    columns.clear()
    examples = replace(Examples.of(schema.layout, fields, numbers), labels=classes, weights=weights)
    fields.clear()
    train, held_out = examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))
    counts = train.count(len(dictionary.keys))
    return Corpus(schema, replace(dictionary, counts=counts), train, held_out)
