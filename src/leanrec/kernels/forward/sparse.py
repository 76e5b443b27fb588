"""Reading the rows of a pruned table.

A row is a bit for each weight, and the weights whose bits are set lie side by side in `values`. So
a look-up starts at the row's first value and takes the next one at each set bit.
"""

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import share, threaded


@threaded
def decode(
    task: int,
    tasks: int,
    mask: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    scale: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the `rows`. `values[0]` is a zero, which every pruned weight reads."""
    first, last = share(task, tasks, len(rows))
    for at in range(first, last):
        row = rows[at]
        place = starts[row]
        for column in range(out.shape[1]):
            kept = (mask[row, column >> 3] >> (column & 7)) & 1
            place += kept
            out[at, column] = float32(values[place * kept]) * scale[column]
