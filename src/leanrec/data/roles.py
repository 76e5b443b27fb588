"""Deciding what a column is: an ID, a number, a list or a time."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from leanrec.data import cells as reading
from leanrec.data import times
from leanrec.data.scan import Scanned
from leanrec.data.schema import Column, Role
from leanrec.errors import DataError
from leanrec.kernels.hashing import MISSING
from leanrec.options import DataOptions

_ID_WORDS = {"id", "ids", "uid", "code", "zip", "zipcode", "key", "sku", "ip", "token", "type"}
_ID_WORDS |= {"user", "item", "userid", "itemid", "category"}
_AMOUNT_WORDS = {"count", "counts", "cnt", "num", "n", "total", "price", "amount", "age", "qty"}
_AMOUNT_WORDS |= {"quantity", "duration", "days", "seconds", "minutes", "clicks", "views"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "hour", "day", "dt"}
_SURE = 4.0  # standard errors
_FEW_VALUES = 24


@dataclass
class Evidence:
    """For each distinct cell of a column: its training rows, and how many are positive."""

    counts: np.ndarray
    positives: np.ndarray


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]


def bucket_edges(values: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Edges that give buckets of about equal size, and any frequent value a bucket of its own.

    Each edge is the shortest decimal that separates its two neighbours, to keep the file small.
    """
    known = np.isfinite(values) & (counts > 0)
    values, inverse = np.unique(values[known], return_inverse=True)
    counts = np.bincount(inverse, counts[known], len(values))
    buckets = np.clip(counts.sum() ** (1 / 3) / 2, 8, 64)
    if len(values) <= max(buckets, _FEW_VALUES):
        cuts = np.arange(1, len(values))
    else:
        middles = (np.cumsum(counts) - counts / 2) / counts.sum() * buckets
        alone = counts * buckets >= counts.sum()
        cuts = 1 + np.flatnonzero((np.diff(middles.astype(int)) > 0) | alone[1:] | alone[:-1])
    edges = []
    for below, above in zip(values[cuts - 1].tolist(), values[cuts].tolist(), strict=True):
        shorts = (float(f"{below / 2 + above / 2:.{digits}g}") for digits in range(1, 18))
        edges.append(next((edge for edge in shorts if below < edge <= above), above))
    return tuple(edges)


def _excess(groups: np.ndarray, counts: np.ndarray, positives: np.ndarray) -> tuple[float, float]:
    """How far the rate of positives differs between groups, and between the values within each.

    Both are chi-square statistics in standard errors above what chance gives.
    """
    sizes, hits = np.bincount(groups, counts), np.bincount(groups, positives)
    overall, rates = hits.sum() / sizes.sum(), (hits + 0.5) / (sizes + 1)
    between = np.sum((hits - sizes * overall) ** 2 / sizes) / max(overall * (1 - overall), 1e-9)
    expected, spread = counts * rates[groups], (rates * (1 - rates))[groups]
    telling = (expected >= 1) & (counts >= 4)
    within = np.sum(((positives - expected) ** 2 / (counts * spread))[telling])
    spare = telling.sum() - np.sum((counts / sizes[groups])[telling])
    return (
        (between - len(sizes) + 1) / np.sqrt(2 * len(sizes)),
        (within - 1.1 * spare) / np.sqrt(2.5 * max(spare, 4)),
    )


def _rough(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether neighbouring integers differ in frequency as IDs do, and a quantity does not."""
    ends = np.searchsorted(values, values + 1).clip(max=len(values) - 1)
    following = np.where(values[ends] == values + 1, counts[ends], 0)
    both = counts + following
    jumps = np.abs(counts - following) > np.maximum(3 * np.sqrt(both), 0.3 * both)
    common = counts >= 12
    return bool(common.sum() >= 8 and jumps[common].mean() > 0.3)


def _is_quantity(name: str, values: np.ndarray, evidence: Evidence) -> bool:
    """Whether a column of integers measures something, or names something."""
    words = _words(name)
    if words[-1] in _ID_WORDS:
        return False
    known = np.flatnonzero(np.isfinite(values) & (evidence.counts > 0))
    order = known[np.argsort(values[known])]
    values, counts, positives = values[order], evidence.counts[order], evidence.positives[order]
    if len(values) < 3 or np.abs(values).max() >= 2**53:
        return False
    if _AMOUNT_WORDS & set(words):
        return True
    middle = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    tapers = middle - values[0] < 0.2 * (values[-1] - values[0])
    if len(values) <= _FEW_VALUES:  # either role gives each value its own row
        falls = bool(np.all(np.diff(counts[counts.argmax() :]) <= 3 * np.sqrt(counts[-1]) + 3))
        return bool(tapers and falls and values[0] in (0, 1) and values[2] == values[0] + 2)
    buckets = np.searchsorted(bucket_edges(values, counts), values, side="right")
    trend, own_effects = _excess(buckets, counts, positives)
    # Some of a steep trend shows within buckets too, and some own effects show between them.
    if own_effects > max(_SURE, trend / 20):
        return False
    rough = _rough(values, counts)
    repeats = counts @ counts / counts.sum()
    if trend > _SURE and (not rough or np.sum(counts >= 12) > 4 * buckets.max() or repeats < 12):
        return True
    return bool(tapers and not rough)


def _is_time(column: Scanned, values: np.ndarray) -> bool:
    """Whether numbers are moments: named so, and either epoch times or compact dates."""
    if _words(column.name)[-1] not in _TIME_WORDS:
        return False
    earliest = np.nanmin(times.from_epoch(values), initial=np.inf)
    return bool(5e8 < earliest < 5e9 or times.compact_form(column.cells, column.name))


def of_header(column: Scanned, kind: str | None) -> Role | None:
    """The role that a RecBole header's type gives."""
    if kind == "float" and times.are_numbers(column.cells):
        return "time" if _is_time(column, reading.numbers(column.cells, ".")) else "numeric"
    return "categorical" if kind == "token" and column.offsets is None else None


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
        return "categorical" if _words(column.name)[-1] in _ID_WORDS else "numeric"
    return "numeric" if _is_quantity(column.name, values, evidence) else "categorical"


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
    edges = bucket_edges(reading.numbers(cells, decimal), evidence.counts)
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
