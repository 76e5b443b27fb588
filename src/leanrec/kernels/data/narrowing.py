"""Moving some columns of a matrix of integers to a narrower type, and back.

Most columns span few values. Less their least value they fit a byte or two, which shrinks a spill.
"""

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.jit import serial


@serial
def column_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most of each column. There must be a row."""
    least = values[0].copy()
    most = values[0].copy()
    for row in range(len(values)):
        for column in range(len(least)):
            least[column] = min(least[column], values[row, column])
            most[column] = max(most[column], values[row, column])
    return least, most


@serial
def narrow_columns(
    values: np.ndarray, columns: np.ndarray, least: np.ndarray, out: np.ndarray
) -> None:
    """`out = values[:, columns] - least`"""
    for row in range(len(out)):
        for at in range(len(columns)):
            out[row, at] = values[row, uint64(columns[at])] - least[at]


@serial
def widen_columns(
    values: np.ndarray, columns: np.ndarray, least: np.ndarray, out: np.ndarray
) -> None:
    """`out[:, columns] = values + least`"""
    for row in range(len(out)):
        for at in range(len(columns)):
            out[row, uint64(columns[at])] = values[row, at] + least[at]
