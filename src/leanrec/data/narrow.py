"""A matrix of codes on a shelf, with each column in the narrowest type that spans it."""

import numpy as np

from leanrec.data.shelf import Shelf
from leanrec.kernels.data.narrowing import column_ranges, narrow_columns, widen_columns


class Narrow:
    """`narrow[first:last]` gives those rows as they were. Most columns take one byte or two."""

    def __init__(self, codes: np.ndarray, shelf: Shelf) -> None:
        self._shape, self._dtype, self._groups = codes.shape, codes.dtype, []
        least, most = column_ranges(codes)
        kinds = np.array([np.min_scalar_type(span).char for span in most - least])
        for kind in np.unique(kinds):
            columns = np.flatnonzero(kinds == kind)
            values = np.empty((len(codes), len(columns)), kind)
            narrow_columns(codes, columns, least[columns], values)
            self._groups.append((columns, least[columns], shelf.put(values)))

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        out = np.empty((len(range(len(self))[rows]), self._shape[1]), self._dtype)
        for columns, least, values in self._groups:
            widen_columns(values[rows], columns, least, out)
        return out
