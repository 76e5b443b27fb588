"""The figures of one model in a comparison."""

from typing import Any

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Examples
from leanrec.objectives import metrics

FREQUENT = 20
"""Training rows, from which an ID is frequent."""

_BINS = 10
_Z = 1.96


def auc_interval(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None
) -> tuple[float, float]:
    """A 95% interval for the AUC over rows like these, by DeLong's variance."""
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    ranks = np.unique(logits, return_inverse=True)[1]
    variance = 0.0
    auc = metrics.auc(labels, logits, weights) or 0
    for own, centre in ((labels > 0, auc), (labels == 0, 1 - auc)):
        others = np.bincount(ranks, weights * ~own)
        beaten = ((np.cumsum(others) - others / 2) / others.sum())[ranks[own]]
        variance += np.sum((weights[own] / weights[own].sum() * (beaten - centre)) ** 2)
    return max(auc - _Z * variance**0.5, 0), min(auc + _Z * variance**0.5, 1)


def familiarity(dataset: Dataset, keys: Examples) -> dict[str, np.ndarray]:
    """Masks of the rows whose rarest single ID was frequent, rare and unseen in training."""
    schema = dataset.schema
    vocabulary = dataset.vocabulary
    index = vocabulary.index(vocabulary.frequent(1), fingerprints=False)
    counts = np.bincount(vocabulary.rows(index), vocabulary.counts, index.rows)
    counts[index.starts[:-1]] = 0
    least = np.full(len(keys), np.inf)
    for column in schema.columns:
        if column.role == "categorical":
            field = schema.field_of(column.name)
            rows = index.find_in(schema.layout.vocabs[field], np.asarray(keys.field(field)))
            least = np.minimum(least, counts[rows])
    return {
        "frequent": least >= FREQUENT,
        "rare": (least > 0) & (least < FREQUENT),
        "unseen": least == 0,
    }


def measure(
    examples: Examples, logits: np.ndarray, slices: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Quality overall, with an interval; on each slice of the rows; and by tenths of the scores."""
    labels = examples.labels
    weights = np.ones(len(labels)) if examples.weights is None else examples.weights
    probs = metrics.probabilities(logits)
    tenths = np.array_split(np.argsort(logits, kind="stable"), _BINS)
    return {
        **metrics.summary(labels, logits, weights),
        "auc_interval": list(auc_interval(labels, logits, weights)),
        "slices": {
            name: metrics.summary(labels[rows], logits[rows], weights[rows])
            if weights[rows].any()
            else {"rows": 0, "auc": None, "log_loss": None}
            for name, rows in slices.items()
        },
        "reliability": [
            [float(np.average(values[rows], weights=weights[rows])) for values in (probs, labels)]
            for rows in tenths
            if weights[rows].any()
        ],
    }
