"""Finding keys in sorted sets that are stored as a bucket directory and packed low bits."""

import numpy as np
from numba import int64, prange, uint64

from leanrec.kernels.bits import read
from leanrec.kernels.hashing import MISSING, mix
from leanrec.kernels.jit import inline, threaded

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


@threaded
def find(
    tasks: int,
    keys: np.ndarray,
    bounds: np.ndarray,
    least: np.ndarray,
    print_bits: np.ndarray,
    sets: np.ndarray,
    directory: np.ndarray,
    words: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fill `rows`. Vocabulary `v` has the keys `bounds[v]:bounds[v + 1]`, and two `sets`."""
    for task in prange(tasks):
        for owner in range(int64(task), len(bounds) - 1, tasks):
            exact, prints = sets[2 * owner], sets[2 * owner + 1]
            for at in range(bounds[owner], bounds[owner + 1]):
                key = keys[at]
                if key == MISSING:
                    row = _row(exact, directory, words, uint64(0))
                elif print_bits[owner] and not -SMALL < key < SMALL:
                    value = mix(uint64(key)) >> uint64(64 - print_bits[owner])
                    row = _row(prints, directory, words, value)
                elif key >= least[owner]:
                    value = uint64(key) - uint64(least[owner]) + uint64(1)
                    row = _row(exact, directory, words, value)
                else:
                    row = -1
                rows[at] = row if row >= 0 else exact["first_row"] - 1
