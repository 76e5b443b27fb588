"""Reading the rows of a pruned table.

A row is a bit for each weight, and the weights whose bits are set lie side by side in `values`. So
a look-up starts at the row's first value and takes the next one at each set bit.
"""

from typing import Any

import numpy as np
from numba import float32, int64

from leanrec.kernels.compiler.jit import serial, share, threaded
from leanrec.kernels.compiler.simd import ones


@serial
def row_starts(mask: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with how many weights are kept before each row. Gives how many are in all."""
    kept = 0
    for row in range(len(mask)):
        out[row] = kept
        for byte in mask[row]:
            kept += int64(ones(byte))
    return kept


@serial
def decode_rows(table: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the `rows`. `values[0]` is a zero, which every pruned weight reads."""
    mask, starts, values, scale = table
    for at in range(len(rows)):
        row = rows[at]
        place = starts[row]
        for column in range(out.shape[1]):
            kept = (mask[row, column >> 3] >> (column & 7)) & 1
            place += kept
            out[at, column] = float32(values[place * kept]) * scale[column]


@threaded
def decode(task: int, tasks: int, table: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """`decode_rows` on all threads."""
    first, last = share(task, tasks, len(rows))
    decode_rows(table, rows[first:last], out[first:last])
