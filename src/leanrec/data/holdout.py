"""Choosing validation rows when the user gives none."""

import numpy as np

from leanrec.errors import DataError
from leanrec.kernels.hashing import mixed

_MOST_ROWS = 500_000


def _wanted(rows: int) -> int:
    """A tenth of the rows; up to a fifth of a small log, whose validation would be noisy."""
    return min(max(rows // 10, min(rows // 5, 2_000), 1), _MOST_ROWS)


def at_random(labels: np.ndarray, seed: int) -> np.ndarray:
    """A mask of random rows, with the same share of each class."""
    held = np.zeros(len(labels), bool)
    order = np.random.default_rng(seed).permutation(len(labels))
    for value in (0, 1):
        rows = order[labels[order] == value]
        count = round(len(rows) * _wanted(len(labels)) / len(labels))
        held[rows[: min(max(count, 1), len(rows) - 1)]] = True
    return held


def _highest(values: np.ndarray, name: str, kind: str) -> np.ndarray:
    """A mask of the rows with the highest values. Rows with one value stay together."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        raise DataError(f"Column {name!r} has one {kind}, so none can be held out. Give --valid.")
    from_the_top = np.cumsum(counts[:0:-1])
    return values >= distinct[-1 - np.abs(from_the_top - _wanted(len(values))).argmin()]


def by_group(keys: np.ndarray, name: str, seed: int) -> np.ndarray:
    """A mask of whole groups, chosen at random."""
    return _highest(mixed(mixed(keys).view(np.int64) ^ seed), name, "group")


def latest(seconds: np.ndarray, name: str) -> np.ndarray:
    """A mask of the latest rows. Rows without a time are trained on."""
    return _highest(np.nan_to_num(seconds, nan=-np.inf), name, "time")
