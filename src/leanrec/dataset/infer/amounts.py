"""Telling a column of amounts from one of IDs, and cutting amounts into buckets."""

import functools
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import pairwise

import numpy as np

from leanrec.features import names
from leanrec.objectives.groups import entropies, smoothed_shares

_AMOUNT_WORDS = {"count", "counts", "cnt", "num", "n", "total", "price", "amount", "age", "qty"}
_AMOUNT_WORDS |= {"quantity", "duration", "days", "seconds", "minutes", "clicks", "views"}
_AMOUNT_WORDS |= {"gain", "loss", "cost", "revenue", "spend", "spent", "salary", "income", "fee"}
_AMOUNT_WORDS |= {"balance", "cents", "usd", "eur"}
_SPIKE = 0.5  # of the rows
_MOST_BUCKETS = 160
_SURE_NATS = 2  # beyond those that it takes to name a value
_SURE = 4.0  # standard errors
_FEW_VALUES = 24
_MANY_VALUES = 500
_SLICES = 200


@dataclass
class LabelCounts:
    """For each distinct cell of a column: its training rows, and how many answer yes.

    `contrasts` has a line for each question about the labels, as `objectives.groups` describes.
    """

    counts: np.ndarray
    contrasts: np.ndarray
    even_buckets: bool = False

    @classmethod
    def unlabelled(cls, counts: np.ndarray) -> "LabelCounts":
        return cls(counts, np.zeros((1, len(counts))))

    @property
    def sums(self) -> np.ndarray:
        """Those of the first question."""
        return self.contrasts[0]


def _by_value(values: np.ndarray, counts: np.ndarray, *more: np.ndarray) -> list[np.ndarray]:
    """The distinct finite values that occur, in order, and the sums of the rest for each."""
    known = np.isfinite(values) & (counts > 0)
    distinct, inverse = np.unique(values[known], return_inverse=True)
    return [distinct, *(np.bincount(inverse, one[known], len(distinct)) for one in (counts, *more))]


def _even_cuts(counts: np.ndarray) -> np.ndarray:
    """The places of the values that start buckets of about equal size."""
    buckets = np.clip(counts.sum() ** (1 / 3) / 2, 8, 64)
    if len(counts) <= max(buckets, _FEW_VALUES):
        return np.arange(1, len(counts))
    middles = (np.cumsum(counts) - counts / 2) / counts.sum() * buckets
    alone = counts * buckets >= counts.sum()
    return 1 + np.flatnonzero((np.diff(middles.astype(int)) > 0) | alone[1:] | alone[:-1])


def _edges(values: np.ndarray, cuts: np.ndarray) -> tuple[float, ...]:
    """Each is the shortest decimal that separates its two neighbours, to keep the file small."""
    edges = []
    for below, above in zip(values[cuts - 1].tolist(), values[cuts].tolist(), strict=True):
        shorts = (float(f"{below / 2 + above / 2:.{digits}g}") for digits in range(1, 18))
        edges.append(next((edge for edge in shorts if below < edge <= above), above))
    return tuple(edges)


def bucket_edges(values: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Edges that give buckets of about equal size, and any frequent value a bucket of its own."""
    values, counts = _by_value(values, counts)
    return _edges(values, _even_cuts(counts))


def span(values: np.ndarray) -> tuple[float, float] | None:
    """The range of the finite values, rounded outwards to three digits."""
    if not len(finite := values[np.isfinite(values)].clip(-1e300, 1e300)):
        return None
    least = Context(3, ROUND_FLOOR).create_decimal(str(finite.min()))
    most = Context(3, ROUND_CEILING).create_decimal(str(finite.max()))
    return float(least), float(most)


def _best_cut(counts: np.ndarray, sums: np.ndarray) -> tuple[float, list[int]]:
    """The most nats to be saved by halving a bucket or setting one value apart, and the cuts.

    `sums` has a line for each question, and the one that gains most counts.
    """
    rows = np.full((len(sums), 1), counts.sum())
    total = sums.sum(1, keepdims=True)
    part_rows = np.r_[counts.cumsum(), counts]
    part_sums = np.hstack([sums.cumsum(1), sums])
    saved = entropies(rows, total) - entropies(part_rows, part_sums)
    saved = (saved - entropies(rows - part_rows, total - part_sums)).max(0)
    sets_apart, at = divmod(int(saved.argmax()), len(counts))
    return saved.max(), [at, at + 1] if sets_apart else [at + 1]


def _telling_cuts(counts: np.ndarray, sums: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The cuts, and more wherever the label changes within a bucket by more than chance."""
    least = _SURE_NATS + np.log(len(counts) * len(sums))
    bounds = {0, *cuts.tolist(), len(counts)}
    best_cut = functools.cache(lambda a, b: _best_cut(counts[a:b], sums[:, a:b]))
    while len(bounds) < _MOST_BUCKETS:
        first, last = max(pairwise(sorted(bounds)), key=lambda bucket: best_cut(*bucket)[0])
        saved, places = best_cut(first, last)
        if saved < least:
            break
        bounds.update(first + place for place in places)
    return np.array(sorted(bounds)[1:-1], np.int64)


def amount_edges(values: np.ndarray, label_counts: LabelCounts) -> tuple[float, ...]:
    """The edges of a numeric column's buckets.

    Where one value, such as 0, fills much of the column, the other rows share out the buckets. A
    bucket is cut again where the label changes within it, and a value that stands out gets its own.
    """
    values, counts, *contrasts = _by_value(values, label_counts.counts, *label_counts.contrasts)
    if len(values) <= _FEW_VALUES or label_counts.even_buckets:
        return _edges(values, _even_cuts(counts))
    sums = np.array(contrasts)

    if counts.max() >= _SPIKE * counts.sum():
        spike = int(counts.argmax())
        cuts = _even_cuts(np.delete(counts, spike))
        cuts = np.r_[cuts + (cuts >= spike), spike, spike + 1]
    else:
        cuts = _even_cuts(_stakes(counts, sums))
    return _edges(values, _telling_cuts(counts, sums, cuts))


def _stakes(counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The rows of each value, with more weight where the label is in doubt.

    So where positives are rare, the range in which they lie gets its share of the buckets.
    """
    slices = np.unique((np.cumsum(counts) - counts) * _SLICES // counts.sum(), return_inverse=True)[
        1
    ]
    rows = np.bincount(slices, counts)
    shares = np.array([np.bincount(slices, line) for line in sums]) / rows
    doubts = (shares * (1 - shares)).sum(0)[slices]
    return counts * (1 + doubts / max(np.average(doubts, weights=counts), 1e-9)) / 2


def _excess(groups: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> tuple[float, float]:
    """How far the mean label differs between groups, and between the values within each.

    Both are chi-square statistics in standard errors above what chance gives.
    """
    sizes = np.bincount(groups, counts)
    totals = np.bincount(groups, sums)
    overall = totals.sum() / sizes.sum()
    means = smoothed_shares(sizes, totals)[groups]
    between = np.sum((totals - sizes * overall) ** 2 / sizes)
    between /= max(overall * (1 - overall), 1e-9)
    expected = counts * means
    spread = means * (1 - means)
    telling = (expected >= 1) & (counts >= 4)
    within = np.sum(((sums - expected) ** 2 / (counts * spread))[telling])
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


def _is_smooth(buckets: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> bool:
    """Whether neighbouring buckets lean the same way.

    A frequent ID has a bucket of its own, so buckets of IDs differ too, but in no order.
    """
    sizes = np.bincount(buckets, counts)
    means = np.bincount(buckets, sums)[sizes > 0] / sizes[sizes > 0]
    sides = np.sign(means - np.median(means))
    return bool(sides[1:] @ sides[:-1] > _SURE / 2 * len(sides) ** 0.5)


def _spiked_amount(values: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> bool:
    """Whether a column is often 0, and otherwise holds amounts and not IDs.

    IDs in which 0 stands for none are numbered densely, or lie evenly over a range. Amounts
    leave gaps, and either thin out towards the top or move the label as they grow.
    """
    others = values != 0
    if counts[~others].sum() < _SPIKE * counts.sum() / 2 or others.sum() < _FEW_VALUES // 2:
        return False
    values = values[others]
    means = (sums / counts)[others]
    span = values[-1] - values[0]
    ranks = np.linspace(-1, 1, len(values))
    if values[0] > span:  # far from the zeros, as codes of a fixed length are
        return False
    trend = abs(ranks @ means) / max(np.linalg.norm(ranks) * means.std(), 1e-9)
    unevenness = np.abs((values - values[0]) / span - (ranks + 1) / 2).max() * len(values) ** 0.5
    return bool(trend > _SURE or (len(values) < span / 30 and unevenness > _SURE / 2))


def is_quantity(name: str, values: np.ndarray, label_counts: LabelCounts) -> bool:
    """Whether a column of integers measures something, or names something."""
    words = names.words(name)
    if words[-1] in names.ID_WORDS:
        return False
    known = np.flatnonzero(np.isfinite(values) & (label_counts.counts > 0))
    order = known[np.argsort(values[known])]
    values = values[order]
    counts = label_counts.counts[order]
    sums = label_counts.sums[order]
    if len(values) < 3 or np.abs(values).max() >= 2**53:
        return False
    if _AMOUNT_WORDS & set(words) or _spiked_amount(values, counts, sums):
        return True
    middle = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    tapers = middle - values[0] < 0.2 * (values[-1] - values[0])
    if len(values) <= _FEW_VALUES:  # either role gives each value its own row
        falls = bool(np.all(np.diff(counts[counts.argmax() :]) <= 3 * np.sqrt(counts[-1]) + 3))
        return bool(tapers and falls and values[0] in (0, 1) and values[2] == values[0] + 2)
    buckets = np.searchsorted(bucket_edges(values, counts), values, side="right")
    trend, own_effects = _excess(buckets, counts, sums)
    # Some of a steep trend shows within buckets too, and some own effects show between them.
    if own_effects > max(_SURE, trend / 20):
        return False
    rough = _rough(values, counts)
    repeats = counts @ counts / counts.sum()
    is_spread = np.sum(counts >= 12) > 4 * buckets.max()
    if len(values) > _MANY_VALUES and not tapers:  # as hashed IDs with a long tail are
        is_spread &= _is_smooth(buckets, counts, sums)
    if trend > _SURE and (not rough or is_spread or repeats < 12):
        return True
    return bool(tapers and not rough)
