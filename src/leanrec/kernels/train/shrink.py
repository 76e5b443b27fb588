"""Soft thresholding, `sign(v) * relu(|v| - sigmoid(s + offset))`.

The gradient passes straight through to `v`, whether or not the weight is pruned.
"""

import numpy as np

from leanrec.kernels.compiler.jit import serial, share, threaded
from leanrec.kernels.compiler.simd import LANES, clamp, exp, load, splat, store


@serial
def shrink_some(
    values: np.ndarray, s: np.ndarray, offset: float, out: np.ndarray, grads: np.ndarray
) -> None:
    """The kernel, on one thread. `grads` are those of `out` by `s`."""
    zero, one = splat(0.0), splat(1.0)
    for at in range(0, values.size, LANES):
        left = values.size - at
        value = load(values, at, left)
        odds = exp(load(s, at, left) + splat(offset))
        threshold = odds / (one + odds)
        shrunk = value - clamp(value, zero - threshold, threshold)
        sign = clamp(shrunk * splat(1e30), zero - one, one)
        store(out, at, left, shrunk)
        store(grads, at, left, sign * threshold * (threshold - one))


@threaded
def forward(
    task: int,
    tasks: int,
    values: np.ndarray,
    s: np.ndarray,
    offset: float,
    out: np.ndarray,
    grads: np.ndarray,
) -> None:
    first, last = share(task, tasks, len(values))
    shrink_some(values[first:last], s[first:last], offset, out[first:last], grads[first:last])
