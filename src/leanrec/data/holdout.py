"""Choosing validation rows when the user gives none, so that they cannot leak into training."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from leanrec.data import cells as reading
from leanrec.data import times
from leanrec.data.sample import Sample
from leanrec.data.scan import Chunk, Scanned
from leanrec.data.schema import Column
from leanrec.data.sources import in_column
from leanrec.errors import DataError, OptionError
from leanrec.kernels.hashing import mixed
from leanrec.options import DataOptions

MOST_ROWS = 500_000


class Holdout(NamedTuple):
    """A rule in words, and as a function from a chunk and its labels to a mask of its rows."""

    rule: str
    mask: Callable[[Chunk, np.ndarray, np.random.Generator], np.ndarray]


def _at_random(share: float) -> Holdout:
    def mask(chunk: Chunk, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        held = np.zeros(len(labels), bool)
        for value in (0, 1):
            rows = np.flatnonzero(labels == value)
            count = min(max(round(len(rows) * share), 1), max(len(rows) - 1, 0))
            held[random.choice(rows, count, replace=False)] = True
        return held

    return Holdout("at random", mask)


def _highest(
    column: Scanned, value: Callable[[Scanned], np.ndarray], share: float, kind: str, rule: str
) -> Holdout:
    """The rows with the highest values. Rows with one value stay together."""
    name = column.name

    def by_row(column: Scanned) -> np.ndarray:
        with in_column(name):
            return value(column)[column.codes]

    distinct, counts = np.unique(by_row(column), return_counts=True)
    if len(distinct) < 2:
        raise DataError(f"Column {name!r} has one {kind}, so none can be held out. Give --valid.")
    least = distinct[-1 - np.abs(np.cumsum(counts[:0:-1]) - share * counts.sum()).argmin()]
    return Holdout(f"{rule} {name!r}", lambda chunk, *_: by_row(chunk[name]) >= least)


def choose(sample: Sample, features: Sequence[Column], options: DataOptions) -> Holdout:
    """A tenth of the rows; up to a fifth of a small log, whose validation would be noisy."""
    columns, rows = sample.columns, round(len(sample.given) / sample.share)
    share = min(max(rows // 10, min(rows // 5, 2_000), 1), MOST_ROWS) / rows
    timed = {feature.name: feature for feature in features if feature.role == "time"}
    found = [n for n in timed if reading.blank(columns[n].cells)[columns[n].codes].mean() < 0.01]

    def lots(column: Scanned) -> np.ndarray:
        return mixed(mixed(reading.keys(column.cells, True)).view(np.int64) ^ options.seed)

    if options.group:
        return _highest(columns[options.group], lots, share, "group", "whole groups of")
    if name := options.time or next(iter(found), None):
        order = times.day_comes_first(columns[name].cells)

        def moments(column: Scanned) -> np.ndarray:
            """Rows without a time are trained on."""
            day_first = options.day_first if order is None else order
            feature = timed.get(column.name)
            values = (
                feature.values(column.cells) if feature else times.order(column.cells, day_first)
            )
            return np.nan_to_num(values, nan=-np.inf)

        return _highest(columns[name], moments, share, "time", "the latest by")
    if options.history:
        raise OptionError(
            "With --history, a random split leaks: later histories hold the held-out targets. "
            "Give --valid, --group (such as the user) or --time."
        )
    return _at_random(share)
