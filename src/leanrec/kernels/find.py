"""Finding keys in sorted sets that are stored as a bucket directory and packed low bits."""

import numpy as np
from numba import int64, prange, uint64

from leanrec.kernels.bits import read
from leanrec.kernels.hashing import MISSING, mix
from leanrec.kernels.jit import inline, serial, share, threaded

SMALL = 2**48
"""Keys of lesser magnitude are always stored exactly: nearly all of them are integer IDs."""

SET = np.dtype(
    [
        ("first_row", np.int64),
        ("buckets", np.int64),
        ("directory_at", np.int64),
        ("low_bits", np.int64),
        ("bits_at", np.int64),
    ]
)


@inline
def _row(entry: np.void, directory: np.ndarray, words: np.ndarray, value: np.uint64) -> int:
    width = entry["low_bits"]
    bucket = value >> uint64(width)
    if bucket >= uint64(entry["buckets"]):
        return -1
    wanted = value - (bucket << uint64(width))
    at = entry["directory_at"] + int64(bucket)
    low, high = int64(directory[at]), int64(directory[at + 1])
    while low < high:
        middle = (low + high) >> 1
        found = read(words, entry["bits_at"] + middle * width, width)
        if found == wanted:
            return entry["first_row"] + middle
        if found < wanted:
            low = middle + 1
        else:
            high = middle
    return -1


@inline
def row_of(tables: tuple, owner: int, key: int) -> int:
    """The row of a key in one vocabulary, which has two of the sets in `KeyIndex.tables`."""
    least, print_bits, sets, directory, words = tables
    exact, row = sets[2 * owner], -1
    if key == MISSING:
        row = _row(exact, directory, words, uint64(0))
    elif print_bits[owner] and not -SMALL < key < SMALL:
        value = mix(uint64(key)) >> uint64(64 - print_bits[owner])
        row = _row(sets[2 * owner + 1], directory, words, value)
    elif key >= least[owner]:
        row = _row(exact, directory, words, uint64(key) - uint64(least[owner]) + uint64(1))
    return row if row >= 0 else exact["first_row"] - 1


@serial
def _find_some(
    keys: np.ndarray, bounds: np.ndarray, tables: tuple, first: int, last: int, rows: np.ndarray
) -> None:
    for owner in range(len(bounds) - 1):
        for at in range(max(bounds[owner], first), min(bounds[owner + 1], last)):
            rows[at] = row_of(tables, owner, keys[at])


@threaded
def find(tasks: int, keys: np.ndarray, bounds: np.ndarray, tables: tuple, rows: np.ndarray) -> None:
    """Fill `rows`. Vocabulary `v` has the keys `bounds[v]:bounds[v + 1]`."""
    least, print_bits, sets, directory, words = tables  # a parallel loop cannot take the tuple
    for task in prange(tasks):
        first, last = share(task, tasks, len(keys))
        _find_some(keys, bounds, (least, print_bits, sets, directory, words), first, last, rows)
