"""Choosing validation rows when the user gives none, so that they cannot leak into training."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from leanrec.dataset import copies
from leanrec.dataset.infer.clock import event_time
from leanrec.dataset.sample import Sample
from leanrec.dataset.scan import Chunk, Scanned
from leanrec.distributed.group import ProcessGroup
from leanrec.errors import DataError, OptionError
from leanrec.features import cells as reading
from leanrec.features import times
from leanrec.features.cells import in_column
from leanrec.features.schema import Column
from leanrec.kernels.ids.hashing import mixed
from leanrec.options import DataOptions

MOST_ROWS = 500_000


class Holdout(NamedTuple):
    """A rule in words, and as a function from a chunk and its strata to a mask of its rows."""

    rule: str
    mask: Callable[[Chunk, np.ndarray, np.random.Generator], np.ndarray]


class Unsplit(NamedTuple):
    """A log that has been read, and of which no rows are held out yet."""

    sample: Sample
    weighted: np.ndarray
    """A mask of the sample's rows that weigh anything."""
    chunks: Iterable[tuple[Chunk, np.ndarray]]
    """This rank's, each with its rows' strata: `Objective.high`."""
    world: ProcessGroup
    updating: bool
    """Whether these are an update's rows, which may well be of one day or group."""


def _at_random(share: float) -> Holdout:
    def mask(chunk: Chunk, strata: np.ndarray, random: np.random.Generator) -> np.ndarray:
        held = np.zeros(len(strata), bool)
        for stratum in range(copies.STRATA):
            rows = np.flatnonzero(strata == stratum)
            count = min(max(round(len(rows) * share), 1), max(len(rows) - 1, 0))
            held[random.choice(rows, count, replace=False)] = True
        return held

    return Holdout("at random", mask)


def _whole_originals(found: copies.Copies, share: float, seed: int, alone: bool) -> Holdout:
    """Random rows with their copies. A chunk that is `alone` gives its share of each stratum."""

    def mask(chunk: Chunk, strata: np.ndarray, _: np.random.Generator) -> np.ndarray:
        lots = mixed(found.originals(chunk, strata) ^ seed) / 2.0**64
        if not alone:
            return lots < share
        bars = []
        for stratum in range(len(found.most)):
            distinct = np.unique(lots[strata == stratum]) if stratum in strata else [0]
            bars.append(distinct[min(max(round(len(distinct) * share), 1), len(distinct) - 1)])
        return lots < np.array(bars)[strata]

    return Holdout("at random, each with its copies", mask)


def _highest(
    column: Scanned,
    value: Callable[[Scanned], np.ndarray],
    counted: np.ndarray,
    share: float,
    rule: str,
) -> Holdout | None:
    """The rows with the highest values, if there are several. Rows with one value stay together.

    The share is of the rows in the mask `counted`.
    """
    name = column.name

    def by_row(column: Scanned) -> np.ndarray:
        with in_column(name):
            return value(column)[column.codes]

    distinct, counts = np.unique(by_row(column)[counted], return_counts=True)
    if len(distinct) < 2:
        return None
    least = distinct[-1 - np.abs(np.cumsum(counts[:0:-1]) - share * counts.sum()).argmin()]
    return Holdout(f"{rule} {name!r}", lambda chunk, *_: by_row(chunk[name]) >= least)


def _moments(
    column: Scanned, features: Sequence[Column], options: DataOptions
) -> Callable[[Scanned], np.ndarray]:
    """What puts the column's cells in order. Rows without a time come first, and are trained on."""
    timed = (one for one in features if (one.name, one.role) == (column.name, "time"))
    feature = next(timed, None)
    day_first = options.day_first
    if feature is None and day_first is None:
        day_first = times.day_comes_first(column.cells)

    def moments(column: Scanned) -> np.ndarray:
        values = feature.values(column.cells) if feature else times.order(column.cells, day_first)
        return np.nan_to_num(values, nan=-np.inf)

    return moments


def choose(log: Unsplit, features: Sequence[Column], options: DataOptions) -> Holdout:
    """A tenth of the rows; up to a fifth of a small log, whose validation would be noisy."""
    sample = log.sample
    columns = sample.columns
    rows = round(len(sample.given) / sample.share)
    share = min(max(rows // 10, min(rows // 5, 2_000), 1), MOST_ROWS) / rows

    def lots(column: Scanned) -> np.ndarray:
        return mixed(mixed(reading.keys(column.cells, True)).view(np.int64) ^ options.seed)

    found = None
    if name := options.group:
        found = _highest(columns[name], lots, log.weighted, share, "whole groups of")
    elif name := options.time or event_time(columns, features):
        moments = _moments(columns[name], features, options)
        found = _highest(columns[name], moments, log.weighted, share, "the latest by")
    if found:
        return found
    if (options.group or options.time) and not log.updating:
        kind = "group" if options.group else "time"
        raise DataError(f"Column {name!r} has one {kind}, so none can be held out. Give --valid.")
    if options.history and not name:
        raise OptionError(
            "With --history, a random split leaks: later histories hold the held-out targets. "
            "Give --valid, --group (such as the user) or --time."
        )
    compared = [columns[feature.name] for feature in features]
    if copied := copies.find(log.chunks, compared, rows, log.world):
        alone = log.world.size == 1 and sample.share == 1
        return _whole_originals(copied, share, options.seed, alone)
    return _at_random(share)
