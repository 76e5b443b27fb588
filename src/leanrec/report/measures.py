"""The figures of one model in a comparison."""

from typing import Any

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Examples
from leanrec.objectives import Objective, SingleLabel
from leanrec.objectives.metrics import auc_interval, reliability

FREQUENT = 20
"""Training rows, from which an ID is frequent."""

_FOLDS = 30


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


def _interval(
    objective: SingleLabel, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray
) -> list[float]:
    """A 95% interval for the first metric. But for the AUC, it is from the spread over folds."""
    metric = objective.kept_metrics[0]
    if objective.label.positive:
        return list(auc_interval(labels, raw, weights))
    folds = np.array_split(np.random.default_rng(0).permutation(len(labels)), _FOLDS)
    found = [objective.metrics(labels[rows], raw[rows], weights[rows])[metric] for rows in folds]
    figures = [figure for figure in found if figure is not None]
    margin = 2 * float(np.std(figures)) / max(len(figures) - 1, 1) ** 0.5
    whole = objective.metrics(labels, raw, weights)[metric] or 0
    return [whole - margin, whole + margin]


def measure(
    objective: Objective, examples: Examples, raw: np.ndarray, slices: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Quality overall. For the first label also an interval, slices, and tenths of the scores."""
    every = np.ones(len(examples)) if examples.weights is None else examples.weights
    whole = objective.metrics(examples.labels, raw, every)
    whole["loss"] = objective.mean_loss(examples.labels, raw, every)
    first, known, labels, raw, _ = next(objective.known(examples.labels, raw, None))
    weights = every[known]
    masks = {name: rows[known] for name, rows in slices.items()}
    return {
        **first.metrics(labels, raw, weights),
        **whole,
        f"{first.kept_metrics[0]}_interval": _interval(first, labels, raw, weights),
        "slices": {
            name: first.metrics(labels[rows], raw[rows], weights[rows])
            if weights[rows].any()
            else {"rows": 0, **dict.fromkeys(first.kept_metrics)}
            for name, rows in masks.items()
        },
        "reliability": reliability(*first.pairs(labels, raw), weights),
    }
