"""Soft thresholding, `sign(v) * relu(|v| - sigmoid(s + offset))`, by which PEP prunes.

A weight within its learned threshold becomes exactly zero. The gradient passes straight through to
`v`, whether or not the weight is pruned. That by `s` is written on the way in, beside the result.
"""

import numpy as np

from leanrec.kernels.compiler.jit import serial, share, threaded
from leanrec.kernels.compiler.simd import LANES, clamp, exp, load, splat, store


@serial
def shrink_rows(
    values: np.ndarray, s: np.ndarray, offset: float, out: np.ndarray, grads: np.ndarray
) -> None:
    """Fill `out`, and `grads` with its derivative by `s`."""
    zero = splat(0.0)
    one = splat(1.0)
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
def shrink_into(
    task: int,
    tasks: int,
    values: np.ndarray,
    s: np.ndarray,
    offset: float,
    out: np.ndarray,
    grads: np.ndarray,
) -> None:
    """`shrink_rows` on all threads."""
    first, last = share(task, tasks, len(values))
    shrink_rows(values[first:last], s[first:last], offset, out[first:last], grads[first:last])
