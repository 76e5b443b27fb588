"""Deciding what a column is: an ID, a number, a list or a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.dataset.infer.amounts import (
    LabelCounts,
    amount_edges,
    bucket_edges,
    is_quantity,
    span,
)
from leanrec.dataset.scan import Scanned
from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import durations, epochs, ids, names, times
from leanrec.features.schema import Column, Role
from leanrec.io import jsonlines
from leanrec.kernels.ids.hashing import MISSING
from leanrec.options import DataOptions


def _is_time(column: Scanned, values: np.ndarray) -> bool:
    """Whether numbers are moments: named so, and either epoch times or compact dates."""
    if not names.is_like_a_time(column.name):
        return False
    return bool(epochs.are_recent(values) or epochs.compact_form(values, column.name))


def of_header(column: Scanned, kind: str | None) -> Role | None:
    """The role that a RecBole header's type gives."""
    if kind == "float" and times.are_numbers(column.cells):
        return "time" if _is_time(column, reading.numbers(column.cells, ".")) else "numeric"
    return "categorical" if kind == "token" and column.offsets is None else None


def of_time(column: Scanned) -> Role:
    """The role of `--time`. Small numbers put rows in order, but have no hour or weekday."""
    if not times.are_numbers(column.cells):
        return "time"
    values = times.order(column.cells, None)
    if np.nanmax(values) > epochs.EARLIEST:
        return "time"
    form = epochs.compact_form(values, column.name)
    return "time" if form and (form != "days" or names.is_like_a_time(column.name)) else "numeric"


def _role_by_spelling(cells: pa.Array) -> Role | None:
    """None if the cells are numbers, whose values must decide."""
    head = cells[:200]
    if durations.look_like_durations(head) and durations.look_like_durations(cells):
        return "numeric"
    if reading.number_share(head) < 0.9:
        return "categorical"
    if (share := reading.number_share(cells)) < 1:
        # Stray text among integers is one more ID. Among decimals it is a fault, to be named.
        decimals = pc.mean(pc.match_substring_regex(cells, r"^-?\d+[.,]\d+$")).as_py()
        amounts = decimals > 0.5 or reading.have_units(cells)
        return "numeric" if share > 0.95 and amounts else "categorical"
    if reading.have_units(cells):
        return "numeric"
    words = reading.present(cells)
    if pc.any(pc.match_substring_regex(words, r"^0\d|\..*\..*\.|^\d+e\d+$")).as_py():
        return "categorical"  # 007, 10.0.0.1 and hexadecimal digits
    return None


def _role(column: Scanned, label_counts: LabelCounts, decimal: reading.Decimal | None) -> Role:
    if column.offsets is not None:
        return "list"
    cells = column.cells
    if times.look_like_dates(cells[:200]) and times.look_like_dates(cells):
        return "time"
    # Each pattern is compiled again for each column, so the commonest kind takes a short way.
    is_plain = ids.all_match(cells, r"^(-?(0|[1-9]\d*)(\.\d+)?)?$")
    if not is_plain and (role := _role_by_spelling(cells)):
        return role
    try:
        mark = decimal or (None if is_plain else reading.decimal_mark(cells))
        values = reading.numbers(cells, mark or ".")
    except DataError:
        return "categorical"
    finite = values[np.isfinite(values)]
    if not len(finite):
        return "categorical"
    if _is_time(column, values):
        return "time"
    if np.any(finite != np.floor(finite)):
        return "categorical" if names.words(column.name)[-1] in names.ID_WORDS else "numeric"
    return "numeric" if is_quantity(column.name, values, label_counts) else "categorical"


def holds_objects(column: Scanned) -> bool:
    """Whether the cells are JSON objects, as nested ones in JSON Lines come."""
    firsts = column.cells[:20].to_pylist()
    return sum(map(jsonlines.looks_like, map(str, firsts))) > len(firsts) / 2


def integer_valued(column: Scanned) -> bool:
    """Whether every ID is an integer, perhaps written as a float."""
    cells = column.cells.filter(column.keys != MISSING)
    pattern = r"^(0|-?[1-9]\d*)(\.0+|(\.\d+)?[eE]\+\d+)?$"
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py()
        for part in (cells[:200], cells)
    )


def _ids(
    column: Scanned, label_counts: LabelCounts, role: Role, decimal: reading.Decimal | None
) -> Column:
    whole = integer_valued(column)
    filled = column.keys != MISSING
    cells = column.cells.filter(filled)
    holds = "number" if whole else ids.held_by(cells, label_counts.counts[filled])
    if holds == "number" and not whole and not decimal:
        decimal = "," if reading.decimal_mark(cells) == "," else None
    return Column(
        name=column.name,
        role=role,
        whole=whole,
        holds=holds,
        separator=column.separator,
        decimal=decimal if holds == "number" else None,
    )


def _times(column: Scanned, label_counts: LabelCounts, options: DataOptions) -> Column:
    cells = column.cells
    numbers = times.numbers_among(cells, options.decimal)
    compact = epochs.compact_form(numbers, column.name)
    day_first = times.day_comes_first(cells) if options.day_first is None else options.day_first
    feature = Column(
        name=column.name,
        role="time",
        decimal=options.decimal,
        day_first=day_first,
        compact=compact,
        per_second=None if compact else epochs.unit_of(numbers),
    )
    # Edges are whole seconds, as some sources keep a time's fraction and others drop it.
    edges = bucket_edges(np.floor(feature.values(cells)), label_counts.counts)
    return feature.model_copy(update={"edges": tuple(np.ceil(edges).tolist())})


def _amounts(column: Scanned, label_counts: LabelCounts, decimal: reading.Decimal | None) -> Column:
    cells = column.cells
    if durations.look_like_durations(cells[:200]):
        feature = Column(name=column.name, role="numeric", holds="duration")
    else:
        mark = decimal or reading.settle_decimal(cells)
        feature = Column(name=column.name, role="numeric", holds="number", decimal=mark)
    values = feature.values(cells)
    finite = np.abs(values[np.isfinite(values)])
    whole = feature.holds == "number" and finite.max(initial=0) >= 1000 and not np.any(finite % 1)
    settled = {"edges": amount_edges(values, label_counts), "whole": bool(whole)}
    return feature.model_copy(update=settled | {"span": span(values[label_counts.counts > 0])})


def describe(
    column: Scanned,
    label_counts: LabelCounts,
    role: Role | None,
    options: DataOptions,
) -> Column:
    """How to read the column, in the given `role` or else in the one that its cells suggest.

    All that a cell could leave open is settled here: by the options, or else by the whole column.
    """
    role = role or _role(column, label_counts, options.decimal)
    if role == "time":
        return _times(column, label_counts, options)
    if role == "numeric":
        return _amounts(column, label_counts, options.decimal)
    return _ids(column, label_counts, role, options.decimal)


def useless(
    column: Scanned, described: Column, label_counts: LabelCounts, share: float
) -> str | None:
    """Why a column should be left out, if it should, judging by `share` of its rows."""
    seen = np.count_nonzero(label_counts.counts)
    if column.offsets is not None:
        return None if seen else "it is empty"
    if seen == 1:
        return "it has one value"
    if label_counts.counts.max() > 1 or seen < 50 or described.role == "time":
        return None
    if described.role == "categorical":
        return "no value occurs twice"
    keys = column.keys[label_counts.counts > 0]
    dense = 0 <= keys.min() <= keys.max() < keys.min() + 3 * seen / share
    return "it numbers the rows" if dense else None
