"""Raw outputs to predictions, and to the gradient of the loss.

Each label has a link, which reads its own run of a row's raw outputs: one of them, or one for each
class. Under all but the log link, the loss's gradient is the prediction less the label. Under that
one it is the same times `prediction ** (1 - power)`, where a `power` of 1 is Poisson's loss.
"""

from typing import Any

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.simd import LANES, exp, load, splat, store, total, where_positive

IDENTITY = 0
LOGISTIC = 1
LOG = 2
SOFTMAX = 3
LINK = np.dtype(
    [(name, np.int64) for name in ("kind", "first", "end")]
    + [(name, np.float64) for name in ("power", "centre", "spread")]
)
"""It reads the outputs `first:end`. A prediction is `centre + spread * mean`."""
MOST_LOG = 20
"""Where a raw output stops growing under the log link, as `simd.exp` has it."""


@inline
def _finite(raw: float) -> float:
    """A raw output that is no number, from weights that overflow, counts as 0."""
    return 0.0 if np.isnan(raw) else min(max(np.float64(raw), -1e30), 1e30)


@inline
def _softmax(raw: np.ndarray, first: int, end: int, out: np.ndarray) -> None:
    largest = -np.inf
    for at in range(first, end):
        largest = max(largest, _finite(raw[at]))
    summed = 0.0
    for at in range(first, end):
        out[at] = np.exp(_finite(raw[at]) - largest)
        summed += out[at]
    for at in range(first, end):
        out[at] /= summed


@inline
def predict_into(links: np.ndarray, raw: np.ndarray, out: np.ndarray) -> None:
    """`raw` and the float64 `out` are flat, with row after row."""
    for row in range(0, len(raw), links[-1]["end"]):
        for link in links:
            at = row + link["first"]
            if link["kind"] == SOFTMAX:
                _softmax(raw, at, row + link["end"], out)
                continue
            mean = _finite(raw[at])
            if link["kind"] == LOGISTIC:
                mean = 1 / (1 + np.exp(-mean))
            elif link["kind"] == LOG:
                mean = np.exp(min(mean, MOST_LOG))
            out[at] = link["centre"] + link["spread"] * mean


@serial
def predict(links: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """float64, of the shape of `raw`."""
    out = np.empty(raw.shape)
    predict_into(links, raw.ravel(), out.reshape(-1))
    return out


@inline
def _grad(link: Any, raw: Any, labels: Any) -> Any:
    if link["kind"] == LOGISTIC:
        odds = exp(raw)
        return odds / (splat(1.0) + odds) - labels
    if link["kind"] == LOG:
        return (exp(raw) - labels) * exp(raw * splat(1 - link["power"]))
    return raw - labels


@inline
def _where_known(labels: Any, grad: Any) -> Any:
    """A missing label is NaN, which is not positive."""
    return where_positive(labels * labels + splat(1.0), grad)


@inline
def _softmax_grads(raw: np.ndarray, labels: np.ndarray, first: int, end: int, weight: Any) -> None:
    largest = raw[first]
    for at in range(first, end):
        largest = max(largest, raw[at])
    summed = splat(0.0)
    for at in range(first, end, LANES):
        store(raw, at, end - at, exp(load(raw, at, end - at) - splat(largest)))
        summed = summed + load(raw, at, end - at)
    share = splat(1 / total(summed))
    for at in range(first, end, LANES):
        wanted = load(labels, at, end - at)
        grad = load(raw, at, end - at) * share - wanted
        store(raw, at, end - at, _where_known(wanted, grad * weight))


@serial
def loss_grads(links: np.ndarray, raw: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    """Turn float32 `[rows, outputs]` into the gradients of their loss. `weights` may be empty.

    `labels` has the mean that each output should predict.
    """
    rows, outputs = raw.shape
    flat = raw.reshape(-1)
    together = LANES if outputs == 1 else 1
    for link in links:
        for row in range(0, rows, together):
            at = row * outputs + link["first"]
            count = min(together, rows - row)
            if link["kind"] == SOFTMAX:
                weight = splat(weights[row] if len(weights) else np.float32(1))
                _softmax_grads(flat, labels, at, row * outputs + link["end"], weight)
                continue
            wanted = load(labels, at, count)
            grad = _where_known(wanted, _grad(link, load(flat, at, count), wanted))
            store(flat, at, count, grad * load(weights, row, count) if len(weights) else grad)
