"""Rescaling logits so that probabilities match what happens on validation rows."""

import numpy as np

from leanrec.objectives.metrics import log_loss, probabilities

# Priors on the change of slope and of level. A few hundred validation rows know less about the
# base rate than the training rows do, so they can barely move it.
_PRECISIONS = np.array([0.15, 0.04]) ** -2
_MOST_ROWS = 200_000


def calibrate(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None, scale: float | None = None
) -> tuple[float, float]:
    """The positive `scale`, unless it is given, and the `shift` that best fit the logits."""
    every = len(labels) // _MOST_ROWS + 1
    labels = labels[::every]
    logits = logits[::every].astype(np.float64)
    weights = np.ones(len(labels)) if weights is None else weights[::every]
    probability = probabilities(logits)
    pivot = np.average(logits, weights=weights * probability * (1 - probability) + 1e-12)
    inputs = np.array([logits - pivot, np.ones_like(logits)])
    change = np.zeros(2)
    free = slice(0 if scale is None else 1, None)
    if scale is not None:
        change[0] = scale - 1
        probability = probabilities(logits + change[0] * inputs[0])
    for _ in range(12):
        grad = np.einsum("in,n", inputs, weights * (probability - labels)) + _PRECISIONS * change
        curve = np.einsum("in,jn", inputs * weights * probability * (1 - probability), inputs)
        curve += np.diag(_PRECISIONS)
        step = np.linalg.solve(curve[free, free], grad[free]).clip(-0.3, 0.3)
        change[free] -= step
        change[0] = max(change[0], -0.9)
        if np.abs(step).max() < 2e-3:
            break
        probability = probabilities(logits + change[0] * inputs[0] + change[1])
    return float(1 + change[0]), float(change[1] - change[0] * pivot)


def calibrated_loss(labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None) -> float:
    """The log loss that the model will have once it is calibrated. Infinite if it has diverged."""
    if not np.isfinite(logits).all():
        return np.inf
    scale, shift = calibrate(labels, logits, weights)
    return log_loss(labels, scale * logits + shift, weights)
