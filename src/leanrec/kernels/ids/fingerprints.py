"""One int64 for a whole row, built up a column at a time.

Each cell's key is crossed into the row's running value, so equal rows end with equal values.
"""

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.jit import serial, share, threaded
from leanrec.kernels.ids.hashing import cross


@threaded
def fold_cells(
    task: int, tasks: int, prints: np.ndarray, keys: np.ndarray, codes: np.ndarray
) -> None:
    """Cross `keys[codes[row]]` into `prints[row]`."""
    first, last = share(task, tasks, len(prints))
    for row in range(uint64(first), uint64(last)):
        prints[row] = cross(prints[row], keys[uint64(codes[row])])


@serial
def fold_lists(
    prints: np.ndarray, keys: np.ndarray, codes: np.ndarray, offsets: np.ndarray
) -> None:
    """Cross each row's items into `prints[row]`, and then how many there were."""
    for row in range(len(prints)):
        for at in range(offsets[row], offsets[row + 1]):
            prints[row] = cross(prints[row], keys[uint64(codes[at])])
        prints[row] = cross(prints[row], offsets[row + 1] - offsets[row])
