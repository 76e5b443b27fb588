"""The one pass over a log: each column becomes its distinct cells and a code for every row.

Roles, buckets and vocabularies are all settled afterwards from the distinct cells, so they see
the whole log however it is sorted, and text is parsed once.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leanrec.data import cells as reading
from leanrec.data.examples import Ragged
from leanrec.data.schema import Column
from leanrec.data.sources import Source, in_column
from leanrec.errors import DataError
from leanrec.kernels.tally import Tally


@dataclass
class Scanned:
    """One column. Row `r` holds `cells[codes[r]]`, or for a list, the cells of list `r`."""

    name: str
    cells: pa.Array
    """The distinct cells, as text."""
    keys: np.ndarray
    codes: np.ndarray
    offsets: np.ndarray | None = None
    separator: str = "|"


class _Scanner:
    def __init__(self, name: str, separator: str | None) -> None:
        self._name, self._tally = name, Tally()
        self._list = Column(name=name, role="list", separator=separator) if separator else None
        self._cells: list[pa.Array] = []
        self._codes: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []

    def add(self, cells: pa.Array) -> None:
        if self._list:
            cells, lengths = self._list.items(cells)
            self._lengths.append(lengths)
        elif reading.is_list(cells):
            raise DataError("it holds lists in some rows or files. Name it in --list")
        if not pa.types.is_integer(cells.type):
            cells = reading.text(cells)
        codes, firsts = self._tally.add(reading.keys(cells))
        self._codes.append(codes)
        self._cells.append(reading.text(cells.take(firsts)))

    def result(self) -> Scanned:
        cells, codes = pa.concat_arrays(self._cells), np.concatenate(self._codes)
        column = Scanned(self._name, cells, self._tally.keys(), codes)
        if self._list:
            column.offsets = Ragged.of(codes, np.concatenate(self._lengths)).offsets
            column.separator = self._list.separator
        return column


def scan(
    sources: Sequence[Source],
    names: Sequence[str],
    required: Sequence[str],
    lists: Collection[str],
    singles: Collection[str],
    advance: Callable[[int], None],
) -> tuple[dict[str, Scanned], list[int]]:
    """The columns `names` of all the sources end to end, and each source's number of rows.

    A column that is neither in `lists` nor in `singles` is a list if its first cells are.
    """
    scanners: dict[str, _Scanner] = {}
    sizes = []
    for source in sources:
        rows = 0
        for batch in source.filled_batches(names, required):
            for name, cells in batch.items():
                with in_column(name):
                    if name not in scanners:
                        single = name in singles
                        separator = None if single else reading.list_separator(cells, name in lists)
                        scanners[name] = _Scanner(name, separator)
                    scanners[name].add(cells)
            rows += len(cells)
            advance(len(cells))
        if not rows:
            raise DataError(f"There are no rows in {source.where}.")
        sizes.append(rows)
    return {name: scanners.pop(name).result() for name in names}, sizes
