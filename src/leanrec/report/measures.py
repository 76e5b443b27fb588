"""The figures of one model in a comparison."""

from typing import Any

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Examples
from leanrec.objectives import Objective
from leanrec.objectives.metrics import auc_interval

FREQUENT = 20
"""Training rows, from which an ID is frequent."""

_BINS = 10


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
    objective: Objective, examples: Examples, raw: np.ndarray, slices: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Quality overall, with an interval; on each slice of the rows; and by tenths of the scores."""
    labels = examples.labels
    weights = np.ones(len(labels)) if examples.weights is None else examples.weights
    means = objective.predict(raw)
    tenths = np.array_split(np.argsort(raw, kind="stable"), _BINS)
    return {
        **objective.metrics(labels, raw, weights),
        "auc_interval": list(auc_interval(labels, raw, weights)),
        "slices": {
            name: objective.metrics(labels[rows], raw[rows], weights[rows])
            if weights[rows].any()
            else {"rows": 0, "auc": None, "log_loss": None}
            for name, rows in slices.items()
        },
        "reliability": [
            [float(np.average(values[rows], weights=weights[rows])) for values in (means, labels)]
            for rows in tenths
            if weights[rows].any()
        ],
    }
