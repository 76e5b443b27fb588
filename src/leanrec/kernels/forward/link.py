"""Raw outputs to predictions, and to the gradient of the loss.

Each objective pairs its loss with the link under which that gradient is the prediction less the
label. So a kernel needs to know only the link, which it takes as one of the integers below.
"""

import numpy as np

from leanrec.kernels.compiler.jit import serial
from leanrec.kernels.compiler.simd import LANES, exp, load, splat, store

IDENTITY = 0
LOGISTIC = 1


@serial
def predict(link: int, raw: np.ndarray) -> np.ndarray:
    """float64. A raw output that is no number, from weights that overflow, counts as 0."""
    out = np.empty(len(raw))
    for at in range(len(out)):
        value = 0.0 if np.isnan(raw[at]) else np.float64(raw[at])
        out[at] = 1 / (1 + np.exp(-value)) if link == LOGISTIC else value
    return out


@serial
def loss_grads(link: int, raw: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    """Turn float32 `raw` outputs into the gradients of their loss. `weights` may be empty."""
    one = splat(1.0)
    for at in range(0, len(raw), LANES):
        left = len(raw) - at
        predicted = load(raw, at, left)
        if link == LOGISTIC:
            odds = exp(predicted)
            predicted = odds / (one + odds)
        grad = predicted - load(labels, at, left)
        store(raw, at, left, grad * load(weights, at, left) if len(weights) else grad)
