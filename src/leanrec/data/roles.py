"""Deciding what a column is: an ID, a number, a list or a time."""

import numpy as np
import pyarrow.compute as pc

from leanrec.data import cells as reading
from leanrec.data import names, times
from leanrec.data.amounts import ID_WORDS, Evidence, amount_edges, bucket_edges, is_quantity
from leanrec.data.scan import Scanned
from leanrec.data.schema import Column, Role
from leanrec.errors import DataError
from leanrec.kernels.hashing import MISSING
from leanrec.options import DataOptions

_TIME_WORDS = {"ts", "at", "on", "hour", "day", "dt", "when", "epoch", "unix", "utc", "millis"}
_TIME_WORDS |= {"created", "updated", "modified", "t", "tstamp", "moment"}
_TIME_ENDINGS = ("time", "date", "stamp")
_SPAN_WORDS = {"duration", "elapsed", "latency", "spent", "diff", "delta", "gap", "total", "count"}


def _named_like_a_time(name: str) -> bool:
    """`eventTime`, `ts_ms` and `date_added` are. `time_id` and `time_spent` are not."""
    words = names.words(name)
    if words[-1] in ID_WORDS or _SPAN_WORDS.intersection(words):
        return False
    return any(word in _TIME_WORDS or word.endswith(_TIME_ENDINGS) for word in words)


def _is_time(column: Scanned, values: np.ndarray) -> bool:
    """Whether numbers are moments: named so, and either epoch times or compact dates."""
    if not _named_like_a_time(column.name):
        return False
    return bool(times.epoch_unit(values) or times.compact_form(column.cells, column.name))


def of_header(column: Scanned, kind: str | None) -> Role | None:
    """The role that a RecBole header's type gives."""
    if kind == "float" and times.are_numbers(column.cells):
        return "time" if _is_time(column, reading.numbers(column.cells, ".")) else "numeric"
    return "categorical" if kind == "token" and column.offsets is None else None


def of_time(column: Scanned) -> Role:
    """The role of `--time`. Small numbers put rows in order, but have no hour or weekday."""
    cells = column.cells
    small = times.are_numbers(cells) and not np.nanmax(times.order(cells, None)) > 5e8
    return "numeric" if small and not times.compact_form(cells, column.name) else "time"


def _role(column: Scanned, evidence: Evidence, decimal: reading.Decimal | None) -> Role:
    if column.offsets is not None:
        return "list"
    cells, head = column.cells, column.cells[:200]
    if times.look_like_dates(head) and times.look_like_dates(cells):
        return "time"
    if reading.number_share(head) < 0.9:
        return "categorical"
    if (share := reading.number_share(cells)) < 1:
        # Stray text among integers is one more ID. Among decimals it is a fault, to be named.
        decimals = pc.mean(pc.match_substring_regex(cells, r"^-?\d+[.,]\d+$")).as_py()
        return "numeric" if share > 0.95 and decimals > 0.5 else "categorical"
    words = reading.present(cells)
    if pc.any(pc.match_substring_regex(words, r"^0\d|\..*\..*\.|^\d+e\d+$")).as_py():
        return "categorical"  # 007, 10.0.0.1 and hexadecimal digits
    try:
        values = reading.numbers(cells, decimal or ".")
    except DataError:
        return "categorical"
    finite = values[np.isfinite(values)]
    if not len(finite):
        return "categorical"
    if _is_time(column, values):
        return "time"
    if np.any(finite != np.floor(finite)):
        return "categorical" if names.words(column.name)[-1] in ID_WORDS else "numeric"
    return "numeric" if is_quantity(column.name, values, evidence) else "categorical"


def integer_valued(column: Scanned) -> bool:
    """Whether every ID is an integer, perhaps written as a float."""
    cells = column.cells.filter(column.keys != MISSING)
    pattern = r"^(0|-?[1-9]\d*)(\.0+|(\.\d+)?[eE]\+\d+)?$"
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py()
        for part in (cells[:200], cells)
    )


def describe(
    column: Scanned,
    evidence: Evidence,
    role: Role | None,
    options: DataOptions,
) -> Column:
    """How to read the column, in the given `role` or else in the one that its cells suggest."""
    decimal, day_first = options.decimal, options.day_first
    role = role or _role(column, evidence, decimal)
    name, cells = column.name, column.cells
    if role in ("categorical", "list"):
        whole = integer_valued(column)
        return Column(name=name, role=role, whole=whole, separator=column.separator)
    if role == "time":
        shown = times.day_comes_first(cells)
        compact = times.compact_form(cells, name) if times.are_numbers(cells) else None
        edges = bucket_edges(times.seconds(cells, day_first, compact), evidence.counts)
        order = day_first if shown is None else shown
        return Column(name=name, role=role, edges=edges, day_first=order, compact=compact)
    edges = amount_edges(reading.numbers(cells, decimal), evidence)
    commas = pc.any(pc.match_substring(cells, ",")).as_py()
    mark = (reading.decimal_mark(cells) or decimal) if commas else None
    return Column(name=name, role=role, edges=edges, decimal=mark)


def useless(column: Scanned, described: Column, evidence: Evidence, share: float) -> str | None:
    """Why a column should be left out, if it should, judging by `share` of its rows."""
    seen = np.count_nonzero(evidence.counts)
    if column.offsets is not None:
        return None if seen else "it is empty"
    if seen == 1:
        return "it has one value"
    if evidence.counts.max() > 1 or seen < 50 or described.role == "time":
        return None
    if described.role == "categorical":
        return "no value occurs twice"
    keys = column.keys[evidence.counts > 0]
    dense = 0 <= keys.min() <= keys.max() < keys.min() + 3 * seen / share
    return "it numbers the rows" if dense else None
