"""Making some of a batch's IDs look new. Field `f` has `ids[starts[f]:starts[f + 1]]`."""

import numpy as np
from numba import int64, prange, uint64

from leanrec.kernels.hashing import mix
from leanrec.kernels.jit import serial, threaded


@threaded
def scatter(tasks: int, ids: np.ndarray, starts: np.ndarray, rare: np.ndarray, seed: int) -> None:
    """Give a random negative code to each use of `rare[f]` in field `f`."""
    for task in prange(tasks):
        for field in range(int64(task), len(rare), tasks):
            own, found = ids[starts[field] : starts[field + 1]], 0
            for at in range(len(own)):
                found += own[at] == rare[field]
            for at in range(len(own) if found else 0):
                new = -1 - int64(mix(uint64(seed + starts[field] + at)) >> uint64(34))
                own[at] = new if own[at] == rare[field] else own[at]


@serial
def hide(ids: np.ndarray, starts: np.ndarray, unseen: np.ndarray, share: float, seed: int) -> None:
    """Replace a random `share` of field `f`'s IDs by `unseen[f]`, unless that is -1."""
    for field in range(len(unseen)):
        size, draw = starts[field + 1] - starts[field], mix(uint64(seed + field))
        for one in range(int64(share * size + draw * 2.0**-64) if unseen[field] >= 0 else 0):
            ids[starts[field] + int64(mix(draw + uint64(one)) % uint64(size))] = unseen[field]
