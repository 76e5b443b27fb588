"""How much better the winner of a search looks on validation rows than it is.

The choice is made again on random halves of the rows, and each winner is measured on the other
half, after Tsamardinos et al., Bootstrapping the out-of-sample predictions for efficient and
accurate cross-validation, Machine Learning 2018.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leanrec.features.examples import Examples
from leanrec.objectives import Binary, Objective
from leanrec.objectives.metrics import group_aucs

_SPLITS = 10


def _group_shortfalls(labels: np.ndarray, raw: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each row, 1 less its group's AUC, scaled so that the mean is 1 less the GAUC."""
    owners = np.unique(groups, return_inverse=True)[1]
    positives = np.bincount(owners, labels)
    has_both = (positives > 0) & (positives < np.bincount(owners))
    shortfalls = np.zeros(len(has_both))
    shortfalls[has_both] = 1 - group_aucs(labels, raw, None, owners)[0]
    return shortfalls[owners] / max(has_both[owners].mean(), 1e-9)


def row_costs(objective: Objective, valid: Examples, raw: np.ndarray) -> np.ndarray:
    """Each validation row's weighted loss, once the raw outputs are calibrated.

    If the rows have groups, it is their share of what each yes/no label's GAUC falls short by.
    """
    if valid.groups is None:
        raw = objective.calibrated(valid.labels, raw, valid.weights)
        costs = objective.loss(valid.labels, raw).astype(np.float32)
    else:
        costs = np.zeros(len(valid), np.float32)
        for one in objective.known(valid.labels, raw, None):
            if isinstance(one.objective, Binary) and len(one.labels):
                costs[one.rows] += _group_shortfalls(one.labels, one.raw, valid.groups[one.rows])
        if not costs.any():
            return row_costs(objective, replace(valid, groups=None), raw)
    return costs if valid.weights is None else costs * valid.weights


def optimism(
    objective: Objective,
    valid: Examples,
    raws: Sequence[np.ndarray],
    costs: Sequence[np.ndarray],
    winner: int,
) -> tuple[float, ...]:
    """What choosing `raws[winner]`, by the rows' `costs`, has done to each headline figure."""
    random = np.random.default_rng(0)
    gaps = np.zeros(len(objective.recorded))

    @functools.cache
    def calibrated(at: int) -> np.ndarray:
        return objective.calibrated(valid.labels, raws[at], valid.weights)

    def headline(at: int, rows: np.ndarray) -> np.ndarray:
        weights = None if valid.weights is None else valid.weights[rows]
        return objective.headline(valid.labels[rows], calibrated(at)[rows], weights)

    for _ in range(_SPLITS):
        half = random.random(len(valid)) < 0.5
        for choosing, other in ((half, ~half), (~half, half)):
            chosen = int(np.argmin([np.sum(one, where=choosing) for one in costs]))
            if chosen != winner:
                gaps += headline(winner, other) - headline(chosen, other)
    gains = np.maximum(objective.directions * gaps / (2 * _SPLITS), 0)
    return tuple(float(f"{gain:.2g}") for gain in gains)
