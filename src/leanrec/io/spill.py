"""A temporary file of arrays, for a log that does not fit in memory.

The file has no name, so it goes when its process does, even a killed one, and no later run can
read it by mistake.
"""

import tempfile
import threading
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from leanrec.features.examples import Examples, Ragged
from leanrec.host import paging
from leanrec.kernels.data.narrowing import column_ranges, narrow_columns, widen_columns


class SpillFile:
    """Takes arrays, and gives back handles that read slices of them.

    The first `capacity` bytes stay in memory.
    """

    def __init__(self, capacity: int = 0) -> None:
        self._capacity = capacity
        self._size = 0
        self.lock = threading.Lock()

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="leanrec-")  # noqa: SIM115 (it lives as the spill file does)
        weakref.finalize(self, file.close)
        return file

    def put(self, values: np.ndarray) -> "Spilled | np.ndarray":
        with paging.writing_temporary(), self.lock:
            if values.nbytes < self._capacity:
                self._capacity -= values.nbytes
                return values
            start = self._size
            self._size += values.nbytes
            self.file.seek(start)
            self.file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            self.file.flush()
        return Spilled(self, start, values.dtype, values.shape)


@dataclass(frozen=True)
class Spilled:
    """An array in a spill file. `spilled[first:last]` reads those rows into memory."""

    spill_file: SpillFile
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, last, _ = rows.indices(len(self))
        out = np.empty((last - first, *self.shape[1:]), self.dtype)
        with self.spill_file.lock:
            self.spill_file.file.seek(self.start + first * out[:1].nbytes)
            self.spill_file.file.readinto(out.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return out


class Narrow:
    """`narrow[first:last]` gives those rows as they were. Most columns take one byte or two."""

    def __init__(self, codes: np.ndarray, spill_file: SpillFile) -> None:
        self._shape = codes.shape
        self._dtype = codes.dtype
        self._groups = []
        least, most = column_ranges(codes)
        kinds = np.array([np.min_scalar_type(span).char for span in most - least])
        for kind in np.unique(kinds):
            columns = np.flatnonzero(kinds == kind)
            values = np.empty((len(codes), len(columns)), kind)
            narrow_columns(codes, columns, least[columns], values)
            self._groups.append((columns, least[columns], spill_file.put(values)))

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        out = np.empty((len(range(len(self))[rows]), self._shape[1]), self._dtype)
        for columns, least, values in self._groups:
            widen_columns(values[rows], columns, least, out)
        return out


class Shrunk:
    """One column in a spill file. `shrunk[first:last]` and `np.asarray` give it as it was.

    Whole numbers take the fewest bytes that hold their range, and a constant takes none.
    """

    def __init__(self, values: np.ndarray, spill_file: SpillFile) -> None:
        self._size = len(values)
        self._dtype = values.dtype
        self._least: Any = values.min()
        self._values: Spilled | np.ndarray | None = None
        span = float(values.max()) - float(self._least)
        if not span:
            return
        kind = values.dtype.kind
        if kind != "b" and span < 2**32:
            steps = (values - self._least).astype(np.min_scalar_type(int(span)))
            if kind != "f" or np.array_equal(steps.astype(self._dtype) + self._least, values):
                self._values = spill_file.put(steps)
                return
        self._least = None
        self._values = spill_file.put(values.copy())  # a view would keep its whole array alive

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._values is None:
            return np.full(len(range(self._size)[rows]), self._least, self._dtype)
        values = self._values[rows].astype(self._dtype)
        if self._least is not None:
            values += self._least
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]


def spill_examples(examples: Examples, spill_file: SpillFile) -> Examples:
    """The same examples in a spill file, where only `len` and `slice` work on them."""

    def put(values: np.ndarray) -> Any:
        narrow = values is examples.singles and values.size
        return Narrow(values, spill_file) if narrow else spill_file.put(values)

    return examples.changed(put, lambda lists: Ragged._make(map(put, lists)))
