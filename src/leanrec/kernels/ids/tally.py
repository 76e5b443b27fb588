"""Numbering the distinct keys of a stream, as they first appear.

An open-addressing hash table holds each key beside its code, so a look-up is one cache miss, and
that is fetched several keys ahead. The kernel stops at a full table, which `Tally` then grows.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.simd import prefetch
from leanrec.kernels.ids.hashing import GOLDEN, PADDING

_AHEAD = 32
_SMALL = 2**13  # slots. A table that stays in cache is kept emptier, so that few keys collide.


@inline
def _home(key: int, slots: int) -> np.uint64:
    spread = (uint64(key) ^ (uint64(key) >> uint64(32))) * GOLDEN
    return (spread >> uint64(32)) * uint64(slots) >> uint64(32)


@inline
def _slot(slots: np.ndarray, keys: np.ndarray, at: int) -> np.uint64:
    """Where `keys[at]` is, or would go."""
    mask = uint64(len(slots) - 1)
    if at + _AHEAD < len(keys):
        prefetch(slots, 2 * int64(_home(keys[uint64(at + _AHEAD)], len(slots))))
    slot = _home(keys[at], len(slots))
    while slots[slot, 0] != keys[at] and slots[slot, 0] != PADDING:
        slot = (slot + uint64(1)) & mask
    return slot


@serial
def _number(
    slots: np.ndarray, size: int, keys: np.ndarray, codes: np.ndarray, firsts: np.ndarray
) -> tuple[int, int]:
    """Number keys until the table is too full. Returns how many were done, and were new."""
    new = 0
    most = len(slots) // (8 if len(slots) <= _SMALL else 2)
    for at in range(len(keys)):
        slot = _slot(slots, keys, at)
        if slots[slot, 0] == PADDING:
            if size + new >= most:
                return at, new
            slots[slot, 0] = keys[at]
            slots[slot, 1] = size + new
            firsts[new] = at
            new += 1
        codes[at] = slots[slot, 1]
    return len(keys), new


@serial
def _find(slots: np.ndarray, keys: np.ndarray, codes: np.ndarray) -> None:
    for at in range(len(keys)):
        slot = _slot(slots, keys, at)
        codes[at] = -1 if slots[slot, 0] == PADDING else slots[slot, 1]


@serial
def _list(slots: np.ndarray, keys: np.ndarray) -> None:
    for slot in range(len(slots)):
        if slots[slot, 0] != PADDING:
            keys[slots[slot, 1]] = slots[slot, 0]


class Tally:
    """Gives keys the codes 0, 1, 2, ... in the order in which they first appear."""

    def __init__(self) -> None:
        self._slots = np.full((1024, 2), PADDING, np.int64)  # key, code
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def keys(self) -> np.ndarray:
        """The key of each code."""
        keys = np.empty(self._size, np.int64)
        _list(self._slots, keys)
        return keys

    def add(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The int32 code of each key, and where in `keys` each new code first appears."""
        keys = np.require(keys, np.int64, ["C", "W"])
        codes = np.empty(len(keys), np.int32)
        firsts = np.empty(len(keys), np.int64)
        done = found = 0
        while True:
            count, new = _number(self._slots, self._size, keys[done:], codes[done:], firsts[found:])
            firsts[found : found + new] += done
            done += count
            found += new
            self._size += new
            if done == len(keys):
                return codes, firsts[:found]
            self._grow()

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The code of each key, or -1 if it has none."""
        codes = np.empty(len(keys), np.int32)
        _find(self._slots, np.require(keys, np.int64, ["C", "W"]), codes)
        return codes

    def _grow(self) -> None:
        known = self.keys()
        slots = len(self._slots) * (4 if len(self._slots) < 2**16 else 2)
        del self._slots
        self._slots = np.full((slots, 2), PADDING, np.int64)
        self._size = 0
        self.add(known)
