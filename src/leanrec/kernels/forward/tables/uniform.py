"""Reading the rows of a table whose weights all have one type, and whose columns have scales."""

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import serial


@serial
def decode_rows(values: np.ndarray, scale: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the `rows` of the flat `values`."""
    width = out.shape[1]
    for at in range(len(rows)):
        for column in range(width):
            out[at, column] = float32(values[uint64(rows[at] * width + column)]) * scale[column]
