"""How well scores rank rows, and adding up any metric in bounded memory.

A label that is ranked is 0 or 1, or the share of a row's weight that is 1.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Weights = np.ndarray | None

EXACT_ROWS = 2_000_000
HIGHER_IS_BETTER = ("auc", "accuracy")
"""Among the figures that a file records."""

_Z = 1.96
_GRID = 2.0**-14  # of raw outputs


def ratio(part: float, whole: float) -> float | None:
    """None where it is undefined."""
    return float(part / whole) if whole and np.isfinite(part / whole) else None


def group_aucs(
    labels: np.ndarray, scores: np.ndarray, weights: Weights, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The AUC and the weight of each group that holds both classes. A tie counts as half."""
    order = np.argsort(scores) if groups is None else np.lexsort((scores, groups))
    labels = labels[order]
    scores = scores[order]
    weights = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
    opens = np.arange(len(order)) == 0
    if groups is not None:
        groups = groups[order]
        opens[1:] = groups[1:] != groups[:-1]
    ties = np.flatnonzero(opens | np.r_[True, scores[1:] != scores[:-1]])
    good = np.add.reduceat(weights * labels, ties)
    bad = np.add.reduceat(weights * (1 - labels), ties)
    firsts = np.flatnonzero(opens[ties])
    goods = np.add.reduceat(good, firsts)
    bads = np.add.reduceat(bad, firsts)
    wins = np.add.reduceat(good * _below(bad), firsts) - goods * (np.cumsum(bads) - bads)
    both = (goods > 0) & (bads > 0)
    return wins[both] / (goods * bads)[both], (goods + bads)[both]


def _below(weights: np.ndarray) -> np.ndarray:
    """For each of some ascending scores: the weight of the lower ones, and half of its own."""
    return np.cumsum(weights) - weights / 2


def auc(labels: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float | None:
    """None if there is only one class."""
    if not len(labels):
        return None
    values, _ = group_aucs(labels, scores, weights, None)
    return float(values[0]) if len(values) else None


def auc_interval(labels: np.ndarray, scores: np.ndarray, weights: Weights) -> tuple[float, float]:
    """A 95% interval for the AUC over rows like these, by DeLong's variance."""
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    ranks = np.unique(scores, return_inverse=True)[1]
    variance = 0.0
    area = auc(labels, scores, weights) or 0
    for own, centre in ((labels > 0, area), (labels == 0, 1 - area)):
        others = np.bincount(ranks, weights * ~own)
        beaten = (_below(others) / others.sum())[ranks[own]]
        variance += np.sum((weights[own] / weights[own].sum() * (beaten - centre)) ** 2)
    return max(area - _Z * variance**0.5, 0), min(area + _Z * variance**0.5, 1)


def average_precision(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float | None:
    """The mean over the positives of the precision at their score. None if there are none."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    good = np.bincount(ranks, weights * labels)
    precisions = good.cumsum() / np.maximum(np.bincount(ranks, weights).cumsum(), 1e-300)
    return ratio(good @ precisions, good.sum())


def reliability(predicted: np.ndarray, actual: np.ndarray, weights: Weights) -> list[list[float]]:
    """The mean of both in each tenth of the predictions."""
    weights = np.ones(len(actual)) if weights is None else weights
    return [
        [float(np.average(values[rows], weights=weights[rows])) for values in (predicted, actual)]
        for rows in np.array_split(np.argsort(predicted, kind="stable"), 10)
        if weights[rows].any()
    ]


class Tally(Protocol):
    """Takes batches of rows, and then gives their metrics."""

    def add(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> None: ...

    def figures(self) -> dict[str, Any]: ...


class Sums:
    """For metrics that follow from `size` sums over the rows."""

    def __init__(
        self, sums: Callable[..., np.ndarray], figures: Callable[..., dict[str, Any]], size: int
    ) -> None:
        self._sums = sums
        self._figures = figures
        self._totals = np.zeros(size)
        self._rows = 0

    def add(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> None:
        self._totals += self._sums(labels.astype(float), raw, weights.astype(float))
        self._rows += len(labels)

    def figures(self) -> dict[str, Any]:
        return {"rows": self._rows} | self._figures(self._totals)


class RankedRows:
    """For metrics that need the rows in order.

    Past `EXACT_ROWS`, rows with nearly one raw output become one weighted row.
    """

    def __init__(self, figures: Callable[..., dict[str, Any]]) -> None:
        self._figures = figures
        self._parts = [np.empty((3, 0))]
        self._rows = 0
        self._fresh = 0

    def add(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> None:
        if self._fresh >= EXACT_ROWS:
            self._merge()
        self._parts.append(np.array([labels, raw, weights], float))
        self._rows += len(labels)
        self._fresh += len(labels)

    def _merge(self) -> None:
        labels, raw, weights = np.hstack(self._parts)
        steps, places = np.unique(np.rint(raw / _GRID), return_inverse=True)
        merged = np.bincount(places, weights)
        shares = np.bincount(places, weights * labels) / np.maximum(merged, 1e-300)
        self._parts = [np.array([shares, steps * _GRID, merged])]
        self._fresh = 0

    def figures(self) -> dict[str, Any]:
        if self._fresh < self._rows:
            self._merge()
        return {"rows": self._rows} | self._figures(*np.hstack(self._parts))
