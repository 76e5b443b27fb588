"""Logits to scores, in one quick call and without PyTorch."""

import numpy as np

from leanrec.kernels.jit import serial


@serial
def sigmoid(logits: np.ndarray) -> np.ndarray:
    """float64. A logit that is no number, from weights that overflow, counts as 0."""
    out = np.empty(len(logits))
    for at in range(len(out)):
        out[at] = 0.5 if np.isnan(logits[at]) else 1 / (1 + np.exp(-np.float64(logits[at])))
    return out
