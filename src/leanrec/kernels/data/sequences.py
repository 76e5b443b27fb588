"""Laying out a batch of users' sequences, and giving each of its items one row.

A slot for every item of the catalogue stands in for a hash table. It is cleared again item by item,
so a batch costs the same however large the catalogue is.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import serial
from leanrec.kernels.ids.hashing import mix


@serial
def events_between(
    firsts: np.ndarray, ends: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ranges end to end, and their bounds. With a `seed` of 0 or more, each is shuffled."""
    bounds = np.zeros(len(firsts) + 1, np.int64)
    bounds[1:] = np.cumsum(ends - firsts)
    events = np.empty(bounds[-1], np.int64)
    for sequence in range(len(firsts)):
        start = bounds[sequence]
        for done in range(ends[sequence] - firsts[sequence]):
            place = start + done
            if seed >= 0:
                draw = mix(uint64(seed + place)) >> uint64(32)
                place = start + int64(draw * uint64(done + 1) >> uint64(32))
                events[start + done] = events[place]
            events[place] = firsts[sequence] + done
    return events, bounds


@serial
def number_items(
    negatives: np.ndarray, items: np.ndarray, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct items, beginning with the distinct `negatives`, and the row of each of `items`.

    `slots` is all -1, and is left so.
    """
    distinct = np.empty(len(negatives) + len(items), np.int64)
    rows = np.empty(len(items), np.int32)
    count = len(negatives)
    distinct[:count] = negatives
    for row in range(count):
        slots[negatives[row]] = row
    for at in range(len(items)):
        item = uint64(items[at])
        is_new = slots[item] < 0
        distinct[count] = item
        rows[at] = slots[item] = count if is_new else slots[item]
        count += is_new
    for row in range(count):
        slots[distinct[row]] = -1
    return distinct[:count], rows
