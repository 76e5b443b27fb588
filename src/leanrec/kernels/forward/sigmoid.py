"""Logits to scores and to the gradient of the log loss, without PyTorch."""

import numpy as np

from leanrec.kernels.compiler.jit import serial
from leanrec.kernels.compiler.simd import LANES, exp, load, splat, store


@serial
def sigmoid(logits: np.ndarray) -> np.ndarray:
    """float64. A logit that is no number, from weights that overflow, counts as 0."""
    out = np.empty(len(logits))
    for at in range(len(out)):
        out[at] = 0.5 if np.isnan(logits[at]) else 1 / (1 + np.exp(-np.float64(logits[at])))
    return out


@serial
def loss_grads(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    """Turn float32 `logits` into the gradients of their log loss. `weights` may be empty."""
    one = splat(1.0)
    for at in range(0, len(logits), LANES):
        left = len(logits) - at
        odds = exp(load(logits, at, left))
        grad = odds / (one + odds) - load(labels, at, left)
        store(logits, at, left, grad * load(weights, at, left) if len(weights) else grad)
