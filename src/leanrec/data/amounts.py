"""Telling a column of amounts from one of IDs, and cutting amounts into buckets."""

from dataclasses import dataclass

import numpy as np

from leanrec.data import names

ID_WORDS = {"id", "ids", "uid", "code", "zip", "zipcode", "key", "sku", "ip", "token", "type"}
ID_WORDS |= {"user", "item", "userid", "itemid", "category"}
_AMOUNT_WORDS = {"count", "counts", "cnt", "num", "n", "total", "price", "amount", "age", "qty"}
_AMOUNT_WORDS |= {"quantity", "duration", "days", "seconds", "minutes", "clicks", "views"}
_SURE = 4.0  # standard errors
_FEW_VALUES = 24


@dataclass
class Evidence:
    """For each distinct cell of a column: its training rows, and how many are positive."""

    counts: np.ndarray
    positives: np.ndarray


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


def is_quantity(name: str, values: np.ndarray, evidence: Evidence) -> bool:
    """Whether a column of integers measures something, or names something."""
    words = names.words(name)
    if words[-1] in ID_WORDS:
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


def amount_edges(values: np.ndarray, evidence: Evidence) -> tuple[float, ...]:
    """The edges of a numeric column's buckets."""
    return bucket_edges(values, evidence.counts)
