"""The area under the ROC curve. A label is 0 or 1, or the share of a row's weight that is 1."""

import numpy as np

Weights = np.ndarray | None

_Z = 1.96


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
