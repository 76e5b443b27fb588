"""Noticing a column that gives the label away."""

import numpy as np

from leanrec.data.scan import Scanned
from leanrec.data.schema import Column
from leanrec.errors import DataError

_NEARLY_PERFECT = 0.99  # AUC
_SURE = 5  # nats of evidence


def _auc(rows: np.ndarray, positives: np.ndarray, scores: np.ndarray) -> float:
    """The AUC of giving each group of `rows` its score."""
    ranks = np.unique(scores, return_inverse=True)[1]
    good, bad = np.bincount(ranks, positives), np.bincount(ranks, rows - positives)
    return float(good @ (np.cumsum(bad) - bad / 2) / (good.sum() * bad.sum()))


def _entropy(rows: np.ndarray, positives: np.ndarray) -> float:
    """The nats that it takes to give the labels of groups whose rates are known."""
    classes = np.array([positives, rows - positives])
    return float(-np.sum(classes * np.log(np.maximum(classes, 1) / rows)))


def _gives_away(keys: np.ndarray, rows: np.ndarray, positives: np.ndarray) -> bool:
    """Whether groups of equal keys tell the classes apart, and by more than memorising rows."""
    groups = np.unique(keys, return_inverse=True)[1]
    groups = np.where(np.bincount(groups, rows)[groups] >= 5, groups + 1, 0)  # rare keys as one
    rows, positives = np.bincount(groups, rows), np.bincount(groups, positives)
    rows, positives = rows[rows > 0], positives[rows > 0]
    before = _entropy(rows.sum(keepdims=True), positives.sum(keepdims=True))
    # Saying which groups are positive costs about as much as giving one label from each.
    rate = positives / rows
    naming = _entropy(np.array([len(rows)]), rate.sum(keepdims=True))
    saved = before - _entropy(rows, positives) - naming
    return saved > max(_SURE, 0.7 * before) and _auc(rows, positives, rate) >= _NEARLY_PERFECT


def check(column: Scanned, feature: Column, rows: np.ndarray, positives: np.ndarray) -> None:
    """Raise DataError if the column alone predicts the label almost perfectly.

    `rows` and `positives` count the training rows of each of its distinct cells.
    """
    if column.offsets is not None:
        return
    seen = rows > 0
    cells, rows, positives = column.cells.filter(seen), rows[seen], positives[seen]
    keys = column.keys[seen] if feature.role == "categorical" else feature.keys(cells)[0]
    leaks = _gives_away(keys, rows, positives)
    if feature.role != "categorical" and min(positives.sum(), (rows - positives).sum()) >= 10:
        values = np.nan_to_num(feature.values(cells), nan=-np.inf)
        leaks |= abs(_auc(rows, positives, values) - 0.5) >= 0.499  # a bucket can hide a threshold
    if leaks:
        role = "time" if feature.role == "time" else feature.role
        raise DataError(
            "it predicts the label almost perfectly on its own, so it was probably recorded after "
            f"the outcome. Leave it out with --ignore {column.name}, or if it is known when rows "
            f"are scored, keep it with --{role} {column.name}"
        )
