"""How much better the winner of a search looks on validation rows than it is.

The choice is made again on random halves of the rows, and each winner is measured on the other
half, after Tsamardinos et al., Bootstrapping the out-of-sample predictions for efficient and
accurate cross-validation, Machine Learning 2018.
"""

from collections.abc import Sequence

import numpy as np

from leanrec.features.examples import Examples
from leanrec.objectives import Objective

_SPLITS = 10


def row_losses(objective: Objective, valid: Examples, raw: np.ndarray) -> np.ndarray:
    """Each validation row's weighted loss, once the raw outputs are calibrated."""
    raw = objective.calibrated(valid.labels, raw, valid.weights)
    losses = objective.loss(valid.labels, raw).astype(np.float32)
    return losses if valid.weights is None else losses * valid.weights


def optimism(
    objective: Objective,
    valid: Examples,
    raws: Sequence[np.ndarray],
    losses: Sequence[np.ndarray],
    winner: int,
) -> tuple[float, float]:
    """What choosing `raws[winner]` has added to its concordance, and taken off its loss."""
    labels = valid.labels
    weights = np.ones(len(labels)) if valid.weights is None else valid.weights
    random = np.random.default_rng(0)
    gaps = np.zeros(2)
    for _ in range(_SPLITS):
        half = random.random(len(labels)) < 0.5
        for choosing, other in ((half, ~half), (~half, half)):
            chosen = int(np.argmin([np.dot(one, choosing) for one in losses]))
            if chosen != winner:
                ours, theirs = (
                    objective.concordance(labels[other], raws[at][other], weights[other])
                    for at in (winner, chosen)
                )
                worse = np.dot(losses[chosen] - losses[winner], other)
                gaps += ours - theirs, worse / max(weights[other].sum(), 1e-9)
    concordance, loss = np.maximum(gaps / (2 * _SPLITS), 0).tolist()
    return round(concordance, 5), round(loss, 5)
