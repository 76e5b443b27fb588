"""Noticing a column that gives the label away."""

import numpy as np

from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.scan import Scanned
from leanrec.errors import DataError
from leanrec.features.examples import Ragged
from leanrec.features.schema import Column
from leanrec.kernels.ids.fingerprints import fold_lists

_NEARLY_PERFECT = 0.99  # AUC
_SURE = 5  # nats of evidence
_LEAST_ROWS = 10  # of each class, for an AUC to mean anything
_SHRINKING = 20  # rows' worth of the usual rate, in each item's
_MOST_LISTS = 50_000


def _auc(rows: np.ndarray, positives: np.ndarray, scores: np.ndarray) -> float:
    """The AUC of giving each group of `rows` its score."""
    ranks = np.unique(scores, return_inverse=True)[1]
    good = np.bincount(ranks, positives)
    bad = np.bincount(ranks, rows - positives)
    return float(good @ (np.cumsum(bad) - bad / 2) / (good.sum() * bad.sum()))


def _entropy(rows: np.ndarray, positives: np.ndarray) -> float:
    """The nats that it takes to give the labels of groups whose rates are known."""
    classes = np.array([positives, rows - positives])
    return float(-np.sum(classes * np.log(np.maximum(classes, 1) / rows)))


def _gives_away(keys: np.ndarray, rows: np.ndarray, positives: np.ndarray) -> bool:
    """Whether groups of equal keys tell the classes apart, and by more than memorising rows."""
    groups = np.unique(keys, return_inverse=True)[1]
    groups = np.where(np.bincount(groups, rows)[groups] >= 5, groups + 1, 0)  # rare keys as one
    rows = np.bincount(groups, rows)
    positives = np.bincount(groups, positives)
    rows, positives = rows[rows > 0], positives[rows > 0]
    before = _entropy(rows.sum(keepdims=True), positives.sum(keepdims=True))
    # Saying which groups are positive costs about as much as giving one label from each.
    rate = positives / rows
    naming = _entropy(np.array([len(rows)]), rate.sum(keepdims=True))
    saved = before - _entropy(rows, positives) - naming
    return saved > max(_SURE, 0.7 * before) and _auc(rows, positives, rate) >= _NEARLY_PERFECT


def _tells(keys: np.ndarray, labels: np.ndarray) -> bool:
    """`_gives_away`, for a key and a label in each row."""
    return _gives_away(keys, np.ones(len(keys)), labels)


def _single_leaks(column: Scanned, feature: Column, label_counts: LabelCounts) -> bool:
    seen = label_counts.counts > 0
    cells = column.cells.filter(seen)
    rows = label_counts.counts[seen]
    positives = label_counts.positives[seen]
    if feature.role == "categorical":
        return _gives_away(column.keys[seen], rows, positives)
    if any(_gives_away(keys, rows, positives) for keys in feature.keys(cells)):
        return True
    if min(positives.sum(), (rows - positives).sum()) < _LEAST_ROWS:
        return False
    values = np.nan_to_num(feature.values(cells), nan=-np.inf)
    return abs(_auc(rows, positives, values) - 0.5) >= 0.499  # a bucket can hide a threshold


def _items_leak(lists: Ragged, labels: np.ndarray, learning: np.ndarray) -> bool:
    """Whether a list's most or least positive item tells the classes apart.

    Some item of a long list always seems to, so rates come from the rows in the mask `learning`,
    and are tried on the others.
    """
    tried = labels[~learning]
    if min(tried.sum(), (1 - tried).sum()) < _LEAST_ROWS:
        return False
    lengths = np.diff(lists.offsets)
    usual = labels.mean()
    size = int(lists.items.max()) + 1
    rows = np.bincount(lists.items, np.repeat(learning, lengths), size)
    positives = np.bincount(lists.items, np.repeat(learning * labels, lengths), size)
    rates = ((positives + _SHRINKING * usual) / (rows + _SHRINKING))[lists.items]
    for extreme in (np.maximum, np.minimum):
        scores = np.full(len(labels), usual)
        scores[lengths > 0] = extreme.reduceat(rates, lists.offsets[:-1][lengths > 0])
        if _auc(np.ones(len(tried)), tried, scores[~learning]) >= _NEARLY_PERFECT:
            return True
    return False


def _list_leaks(column: Scanned, labels: np.ndarray, rows: np.ndarray) -> bool:
    """By its length, as a whole, or by one of its items."""
    assert column.offsets is not None
    lists = Ragged(column.codes.astype(np.int32, copy=False), column.offsets).take(rows)
    if not len(lists.items):
        return False
    fold_lists(prints := np.zeros(len(rows), np.int64), column.keys, *lists)
    return (
        _tells(np.diff(lists.offsets), labels)
        or _tells(prints, labels)
        or _items_leak(lists, labels, prints % 2 == 0)  # equal lists stay on one side
    )


def _refusal(finding: str, name: str, role: str) -> DataError:
    return DataError(
        f"{finding}, so it was probably recorded after the outcome. Leave it out with --ignore "
        f"{name}, or if it is known when rows are scored, keep it with --{role} {name}"
    )


def _some(training: np.ndarray) -> np.ndarray:
    """The places of enough of the training rows to judge lists by."""
    rows = np.flatnonzero(training)
    return rows[:: len(rows) // _MOST_LISTS + 1]


def check(
    column: Scanned,
    feature: Column,
    label_counts: LabelCounts,
    labels: np.ndarray,
    training: np.ndarray,
) -> None:
    """Raise DataError if the column alone predicts the label almost perfectly.

    `labels` are those of all the column's rows, and `training` is a mask of those that count.
    """
    if column.offsets is None:
        leaks = _single_leaks(column, feature, label_counts)
    else:
        leaks = _list_leaks(column, labels[rows := _some(training)], rows)
    if leaks:
        finding = "it predicts the label almost perfectly on its own"
        raise _refusal(finding, column.name, feature.role)


def check_history(
    history: Scanned, target: Scanned, labels: np.ndarray, training: np.ndarray
) -> None:
    """Raise DataError if the history was taken after the outcome, and so ends in its target."""
    assert history.offsets is not None
    rows = np.flatnonzero(training & (np.diff(history.offsets) > 0))
    targets = target.keys[target.codes[rows]]
    for ends in (history.offsets[rows + 1] - 1, history.offsets[rows]):  # it may be newest first
        if len(rows) and _tells(history.keys[history.codes[ends]] == targets, labels[rows]):
            finding = f"whether it holds the row's own {target.name!r} gives the label away"
            raise _refusal(finding, history.name, "list")
