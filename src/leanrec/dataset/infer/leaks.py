"""Noticing a column that gives a yes/no label away."""

import numpy as np

from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.scan import Scanned
from leanrec.errors import DataError
from leanrec.features.examples import Ragged
from leanrec.features.schema import Column
from leanrec.kernels.ids.fingerprints import fold_lists
from leanrec.objectives.groups import concordance, entropies, rarer_rows

_NEARLY_PERFECT = 0.99  # concordance
_SURE = 5  # nats of evidence
_LEAST_ROWS = 10  # telling ones, for a concordance to mean anything
_SHRINKING = 20  # rows' worth of the mean label, in each item's
_MOST_LISTS = 50_000


def _gives_away(keys: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> bool:
    """Whether groups of equal keys tell the label, and by more than memorising rows."""
    groups = np.unique(keys, return_inverse=True)[1]
    groups = np.where(np.bincount(groups, rows)[groups] >= 5, groups + 1, 0)  # rare keys as one
    rows = np.bincount(groups, rows)
    sums = np.bincount(groups, sums)[rows > 0]
    rows = rows[rows > 0]
    means = sums / rows
    before = float(entropies(rows.sum(), sums.sum()))
    # Giving each group's mean costs about as much as giving one label from each.
    naming = entropies(len(rows), means.sum())
    saved = before - entropies(rows, sums).sum() - naming
    if saved <= max(_SURE, 0.7 * before):
        return False
    return concordance(means, means, rows) >= _NEARLY_PERFECT


def _tells(keys: np.ndarray, labels: np.ndarray) -> bool:
    """`_gives_away`, for a key and a label in each row."""
    return _gives_away(keys, np.ones(len(keys)), labels)


def _single_leaks(column: Scanned, feature: Column, label_counts: LabelCounts) -> bool:
    seen = label_counts.counts > 0
    cells = column.cells.filter(seen)
    rows = label_counts.counts[seen]
    sums = label_counts.sums[seen]
    if feature.role == "categorical":
        return _gives_away(column.keys[seen], rows, sums)
    if any(_gives_away(keys, rows, sums) for keys in feature.keys(cells)):
        return True
    if rarer_rows(rows.sum(), sums.sum()) < _LEAST_ROWS:
        return False
    values = np.nan_to_num(feature.values(cells), nan=-np.inf)  # a bucket can hide a threshold
    return abs(concordance(sums / rows, values, rows) - 0.5) >= 0.499


def _items_leak(lists: Ragged, labels: np.ndarray, learning: np.ndarray) -> bool:
    """Whether a list's item with the highest or the lowest mean label tells the label.

    Some item of a long list always seems to, so means come from the rows in the mask `learning`,
    and are tried on the others.
    """
    tried = labels[~learning]
    if rarer_rows(len(tried), tried.sum()) < _LEAST_ROWS:
        return False
    lengths = np.diff(lists.offsets)
    usual = labels.mean()
    size = int(lists.items.max()) + 1
    rows = np.bincount(lists.items, np.repeat(learning, lengths), size)
    sums = np.bincount(lists.items, np.repeat(learning * labels, lengths), size)
    means = ((sums + _SHRINKING * usual) / (rows + _SHRINKING))[lists.items]
    for extreme in (np.maximum, np.minimum):
        scores = np.full(len(labels), usual)
        scores[lengths > 0] = extreme.reduceat(means, lists.offsets[:-1][lengths > 0])
        if concordance(tried, scores[~learning]) >= _NEARLY_PERFECT:
            return True
    return False


def _list_leaks(column: Scanned, labels: np.ndarray, rows: np.ndarray) -> bool:
    """By its length, as a whole, or by one of its items."""
    assert column.offsets is not None
    lists = Ragged(column.codes.astype(np.int32, copy=False), column.offsets).take(rows)
    if not len(lists.items):
        return False
    prints = np.zeros(len(rows), np.int64)
    fold_lists(prints, column.keys, lists.items, lists.offsets)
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
        rows = np.flatnonzero(training)
        rows = rows[:: len(rows) // _MOST_LISTS + 1]
        leaks = _list_leaks(column, labels[rows], rows)
    if leaks:
        finding = "it predicts the label almost perfectly on its own"
        raise _refusal(finding, column.name, feature.role)


def check_history(
    history: Scanned,
    target: Scanned,
    labels: np.ndarray,
    training: np.ndarray,
) -> None:
    """Raise DataError if the history was taken after the outcome, and so ends in its target."""
    assert history.offsets is not None
    rows = np.flatnonzero(training & (np.diff(history.offsets) > 0))
    targets = target.keys[target.codes[rows]]
    for ends in (history.offsets[rows + 1] - 1, history.offsets[rows]):  # it may be newest first
        holds_target = history.keys[history.codes[ends]] == targets
        if len(rows) and _tells(holds_target, labels[rows]):
            finding = f"whether it holds the row's own {target.name!r} gives the label away"
            raise _refusal(finding, history.name, "list")
