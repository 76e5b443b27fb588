"""Making some of a batch's IDs look new, so that training prepares a model for unseen ones.

`hide` sends IDs to the unseen row. IDs whose keys were not kept share one code, and `scatter` has
them hash anywhere, as their keys would. Field `f` has `ids[starts[f]:starts[f + 1]]`.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import serial, threaded
from leanrec.kernels.ids.hashing import mix


@threaded
def scatter(
    task: int, tasks: int, ids: np.ndarray, starts: np.ndarray, rare: np.ndarray, seed: int
) -> None:
    """Give a random negative code to each use of `rare[f]` in field `f`."""
    for field in range(task, len(rare), tasks):
        own = ids[starts[field] : starts[field + 1]]
        found = 0
        for at in range(len(own)):
            found += own[at] == rare[field]
        if not found:
            continue
        for at in range(len(own)):
            new = -1 - int64(mix(uint64(seed + starts[field] + at)) >> uint64(34))
            own[at] = new if own[at] == rare[field] else own[at]


@serial
def hide(ids: np.ndarray, starts: np.ndarray, unseen: np.ndarray, places: np.ndarray) -> None:
    """Replace the IDs at `places` by their field's `unseen`, unless that is -1."""
    for place in places:
        field = np.searchsorted(starts, place, side="right") - 1
        if unseen[field] >= 0:
            ids[place] = unseen[field]
