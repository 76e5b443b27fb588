"""Telling rows that were copied from rows that repeat by nature.

A log that was exported twice, or whose positives were oversampled, has copies. One in training and
its twin in validation reward memorising. But in a log of few columns the same values meet again
by chance, as they will in the rows to be scored, and keeping those together would be as wrong.

Copies give themselves away in two ways: every distinct row of a stratum of labels occurs a multiple
of some number of times, or rows repeat far more than their columns explain and nearly never
disagree.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from leanrec.dataset.scan import Chunk, Scanned
from leanrec.distributed.group import ProcessGroup
from leanrec.kernels.ids.fingerprints import fold_cells, fold_lists

STRATA = 2
_STUDIED_ROWS = 300_000
_LEAST_GROUPS = 10  # of repeated rows, to judge by
_MULTIPLES = 0.9  # of the distinct rows. Chance gives at most a half.
_SELDOM = 0.25  # of the disagreement that unrelated labels would have
_BEYOND_CHANCE = 2  # times the repeats that independent columns would give
_LONG_TAIL = 1.5  # times the variance of a Poisson count
_LARGEST_UNIT = 8  # times the usual number of copies


class Copies(NamedTuple):
    """Up to `most[stratum]` equal rows of a stratum are one row and its copies."""

    columns: Sequence[str]
    most: np.ndarray

    def originals(self, chunk: Chunk, strata: np.ndarray) -> np.ndarray:
        """A number for each row, which it shares with its copies in any chunk."""
        prints = fingerprints(chunk, self.columns) ^ strata
        order = np.argsort(prints, kind="stable")
        earlier = np.empty_like(order)  # equal rows before each
        earlier[order] = np.arange(len(order)) - np.searchsorted(prints[order], prints[order])
        units = earlier // self.most[strata]
        fold_cells(prints, units, np.arange(len(units)))
        return prints


def fold(prints: np.ndarray, column: Scanned) -> None:
    """Mix each row's cell, or list, into its fingerprint."""
    if column.offsets is None:
        fold_cells(prints, column.keys, column.codes)
    else:
        fold_lists(prints, column.keys, column.codes, column.offsets)


def fingerprints(chunk: Chunk, columns: Sequence[str]) -> np.ndarray:
    """An int64 for each row, the same for rows that are equal in these columns."""
    prints = np.zeros(chunk.rows, np.int64)
    for name in columns:
        fold(prints, chunk[name])
    return prints


def _common_factor(counts: np.ndarray) -> int:
    """The largest number of which nearly all the counts are multiples."""
    if len(counts) < _LEAST_GROUPS:
        return 1
    usual = int(np.bincount(counts).argmax())
    factors = (factor for factor in range(usual, 0, -1) if usual % factor == 0)
    return next(factor for factor in factors if np.mean(counts % factor == 0) >= _MULTIPLES)


def _probability_of_equality(columns: Iterable[Scanned]) -> float:
    """How often two rows would be equal if columns were independent. A list counts as one cell."""
    probability = 1.0
    for column in columns:
        codes = column.codes
        if column.offsets is not None:
            prints = np.zeros(len(column.offsets) - 1, np.int64)
            fold(prints, column)
            codes = np.unique(prints, return_inverse=True)[1]
        probability *= float(np.square(np.bincount(codes) / len(codes)).sum())
    return probability


def _across(values: np.ndarray) -> np.ndarray:
    """The sum of the products of every two strata's values."""
    return (values.sum(0) ** 2 - (values**2).sum(0)) / 2


def _seldom_disagree(counts: np.ndarray) -> bool:
    """Whether equal rows nearly always share a stratum. `counts` is `[strata, distinct rows]`."""
    others = np.maximum(counts.sum(0) - 1, 1)  # so that a large group counts by rows, not pairs
    alike = (counts * (counts - 1) / others).sum(1)
    unlike = (_across(counts) / others).sum()
    return bool(unlike <= _SELDOM * _across(np.sqrt(np.maximum(alike, 1))))


def _are_habits(counts: np.ndarray) -> bool:
    """Whether the repeats of the stratum that has most of them are unlike copies.

    Habits have a long tail, where drawing rows again gives each about the same count. And a habit
    is sometimes broken, where a copy disagrees with another row only if the two met by chance.
    """
    present = [own[own > 0] for own in counts]
    meetings = [own @ (own - 1.0) / max(own.sum() ** 2, 1) for own in present]
    repeats = present[int(np.argmax(meetings))] - 1
    repeats = repeats[repeats <= np.quantile(repeats, 0.995)]
    if np.bincount(repeats).argmax() == 0 and repeats.var() > _LONG_TAIL * repeats.mean():
        return True
    by_chance = min(meetings) * _across(np.count_nonzero(counts, 1))
    return bool(np.count_nonzero(_across(counts)) > 1.3 * by_chance + 3 * np.sqrt(by_chance + 1))


def find(
    chunks: Iterable[tuple[Chunk, np.ndarray]],
    sample: Sequence[Scanned],
    rows: int,
    world: ProcessGroup,
) -> Copies | None:
    """The copies in a log of about `rows` rows, if it has any.

    Each chunk comes with its rows' strata, and `sample` has some rows of the columns that count.
    """
    names = [column.name for column in sample]
    every = rows // _STUDIED_ROWS + 1
    parts = []
    for chunk, strata in chunks:
        prints = fingerprints(chunk, names)
        studied = prints % every == 0  # equal rows are studied together, wherever they are
        parts.append((prints[studied], strata[studied]))
    everyone = (part for own in world.gather(parts) for part in own)
    prints, strata = map(np.concatenate, zip(*everyone, strict=True))
    distinct, groups = np.unique(prints, return_inverse=True)
    counts = np.array(
        [np.bincount(groups[strata == at], None, len(distinct)) for at in range(STRATA)]
    )

    most = np.array([_common_factor(own[own > 0]) for own in counts])
    sizes = counts.sum(0)
    if most.max() == 1 and np.count_nonzero(sizes > 1) >= _LEAST_GROUPS:
        pairs = every * (sizes @ (sizes - 1.0))
        expected = rows**2 * _probability_of_equality(sample)
        suspect = pairs > _BEYOND_CHANCE * expected and _seldom_disagree(counts)
        if suspect and not _are_habits(counts):
            usual = [np.median(own[own > 1]) if own.max(initial=0) > 1 else 1 for own in counts]
            most = (_LARGEST_UNIT * np.array(usual)).astype(np.int64)
    return Copies(names, most) if most.max() > 1 else None
