"""The keys of a number or a time.

A model embeds a number as it does an ID: the key is the bucket that the value falls in. A time has
two more keys, its hour of the day and its day of the week, counted from Monday.
"""

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.ids.hashing import MISSING


@inline
def bucket_key(value: float, edges: np.ndarray, part: int) -> int:
    """Part 0 is how many `edges` the value is at least. Of seconds, 1 is the hour and 2 the day."""
    if np.isnan(value):
        return MISSING
    if part == 0:
        count = 0
        for at in range(len(edges)):  # quicker than a search, whose branches cannot be predicted
            count += edges[at] <= value
        return count
    hours = np.int64(value) // 3600
    return hours % 24 if part == 1 else (hours // 24 + 3) % 7  # type: ignore[return-value]


@inline
def position(value: float, edges: np.ndarray) -> float:
    """A number's place among two or more `edges`, from -1 to 1. A missing one has 0."""
    if np.isnan(value):
        return 0.0
    below = bucket_key(value, edges, 0) - 1
    if below < 0 or below == len(edges) - 1:
        return -1.0 if below < 0 else 1.0
    part = (value - edges[below]) / (edges[below + 1] - edges[below])
    return 2 * (below + part) / (len(edges) - 1) - 1


@serial
def positions(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """`position` of each."""
    out = np.empty(len(values))
    for at in range(len(values)):
        out[at] = position(values[at], edges)
    return out


@serial
def bucket_keys(values: np.ndarray, edges: np.ndarray, keys: np.ndarray) -> None:
    """Fill `keys[part, row]`."""
    for part in range(len(keys)):
        for row in range(len(values)):
            keys[part, row] = bucket_key(values[row], edges, part)
