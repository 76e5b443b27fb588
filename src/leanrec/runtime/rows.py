"""Small steps on rows of float32, each with its sums in a fixed order whatever the batch."""

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.kernels.compiler.simd import LANES
from leanrec.kernels.forward.bags import pool_into
from leanrec.kernels.forward.product import product
from leanrec.kernels.forward.unit import unit_rows
from leanrec.storage.packed import PackedRows

_FEW = 256  # rows, which one thread has done before another wakes
_MEANS = np.empty(0, np.float32)  # as the weights of a list's items


def unit_vectors(rows: np.ndarray, dim: int) -> np.ndarray:
    """The first `dim` floats of each row, at unit length."""
    out = np.empty((len(rows), dim), np.float32)
    scales = np.empty(len(rows), np.float32)
    unit_rows(np.ascontiguousarray(rows), out, scales, few=len(rows) < _FEW)
    return out


def list_means(matrix: np.ndarray, lists: Ragged) -> np.ndarray:
    """The mean of each list's rows, or zeros for an empty one."""
    out = np.empty((len(lists.offsets) - 1, matrix.shape[1]), np.float32)
    pool_into(matrix, lists.items.astype(np.int32, copy=False), lists.offsets, _MEANS, out)
    return out


def packed_means(table: PackedRows, lists: Ragged) -> np.ndarray:
    """`list_means` of a packed table, of which only the rows in use are decoded."""
    used, places = np.unique(lists.items, return_inverse=True)
    return list_means(table.read(used.astype(np.int64)), Ragged(places, lists.offsets))


class Linear:
    """`rows @ matrix.T`"""

    def __init__(self, matrix: np.ndarray) -> None:
        self._units = len(matrix)
        self._columns = np.ascontiguousarray(np.pad(matrix.T, ((0, 0), (0, -len(matrix) % LANES))))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), self._columns.shape[1]), np.float32)
        product(np.ascontiguousarray(rows), self._columns, out, few=len(rows) < _FEW)
        return out[:, : self._units]
