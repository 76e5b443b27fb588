"""The one reading of a log: in each chunk, a column becomes its distinct cells and a code per row.

Roles, buckets and vocabularies are all settled afterwards from the distinct cells, so they see
the whole log however it is sorted, and text is parsed once.
"""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import durations, lists
from leanrec.features.cells import Cells, in_column
from leanrec.features.examples import Ragged
from leanrec.features.schema import Column
from leanrec.io.sources import Source
from leanrec.io.spill import SpillFile
from leanrec.kernels.compiler.jit import in_parallel
from leanrec.kernels.ids.tally import Tally

_CODE_BYTES = 16  # with their copies, and a distinct cell's hash slots
_CELL_BYTES = 100


@dataclass
class Scanned:
    """One column. Row `r` holds `cells[codes[r]]`, or for a list, the cells of list `r`."""

    name: str
    cells: pa.Array
    """The distinct cells, as text."""
    keys: np.ndarray
    codes: np.ndarray
    """int32 or, in a log of several chunks, the narrowest type that holds them."""
    offsets: np.ndarray | None = None
    separator: str = "|"

    def take(self, rows: np.ndarray, extra: np.ndarray) -> "Scanned":
        """Some of the rows, with their cells and the `extra` ones."""
        codes, offsets = (
            (self.codes[rows], None)
            if self.offsets is None
            else Ragged(self.codes, self.offsets).take(rows)
        )
        used = np.zeros(len(self.keys), bool)
        used[codes] = used[extra] = True
        codes = (np.cumsum(used, dtype=np.int32) - np.int32(1))[codes]
        cells = self.cells.filter(used)
        keys = self.keys[used]
        return replace(self, cells=cells, keys=keys, codes=codes, offsets=offsets)

    @staticmethod
    def join(parts: Sequence["Scanned"]) -> "Scanned":
        """The parts' rows end to end."""
        if len(parts) == 1:
            return parts[0]
        scanner = _Scanner(parts[0].name, None if parts[0].offsets is None else parts[0].separator)
        for part in parts:
            scanner.number(part.cells, part.keys, part.codes)
            if part.offsets is not None:
                scanner.lengths.append(np.diff(part.offsets))
        return scanner.result()

    def spill(self, spill_file: SpillFile) -> Callable[[], "Scanned"]:
        """Move the column to the spill file. Gives the function that reads it back."""
        name = self.name
        separator = self.separator
        text = reading.buffers(self.cells)
        offsets = [] if self.offsets is None else [self.offsets]
        narrow = self.codes.astype(np.min_scalar_type(len(self.keys)), copy=False)
        spilled = [spill_file.put(part) for part in (*text, self.keys, narrow, *offsets)]

        def read() -> Scanned:
            data, bounds, keys, codes, *offsets = (part[:] for part in spilled)
            cells = pa.LargeStringArray.from_buffers(len(keys), *map(pa.py_buffer, (bounds, data)))
            return Scanned(name, cells, keys, codes, next(iter(offsets), None), separator)

        return read


def _as_text(cells: pa.Array) -> pa.Array:
    """The cells as text. A duration keeps its unit."""
    if pa.types.is_duration(cells.type):
        return durations.as_text(cells)
    return reading.text(cells)


class _Scanner:
    def __init__(self, name: str, separator: str | None) -> None:
        self._name = name
        self._tally = Tally()
        self._list = Column(name=name, role="list", separator=separator) if separator else None
        self._cells: list[pa.Array] = []
        self._codes: list[np.ndarray] = []
        self.lengths: list[np.ndarray] = []
        self.cost = 0

    def take_in(self, batch: Cells) -> int:
        """Gives the number of rows."""
        with in_column(self._name):
            self._add(batch[self._name])
        return len(batch[self._name])

    def _add(self, cells: pa.Array) -> None:
        if self._list:
            cells, lengths = self._list.items(cells)
            self.lengths.append(lengths)
        elif reading.is_list(cells):
            raise DataError("it holds lists in some rows or files. Name it in --list")
        if pa.types.is_dictionary(cells.type) and len(cells.dictionary) < len(cells):
            known = pa.concat_arrays([_as_text(cells.dictionary), reading.text(pa.nulls(1))])
            places = cells.indices.cast(pa.int32()).fill_null(len(known) - 1).to_numpy()
            used = np.bincount(places, minlength=len(known)) > 0
            known = known.filter(used)
            self.number(known, reading.keys(known), (np.cumsum(used) - 1)[places])
        elif cells.type in (pa.float32(), pa.float64()):  # only the distinct ones become text
            distinct = cells.dictionary_encode(null_encoding="encode")
            known = reading.text(distinct.dictionary)
            self.number(known, reading.keys(known), distinct.indices.to_numpy())
        else:
            cells = cells if pa.types.is_integer(cells.type) else _as_text(cells)
            self.number(cells, reading.keys(cells), slice(None))

    def number(self, cells: pa.Array, keys: np.ndarray, places: np.ndarray | slice) -> None:
        codes, firsts = self._tally.add(keys)
        self._codes.append(codes[places].astype(np.min_scalar_type(len(self._tally))))
        self.cost += _CODE_BYTES * len(self._codes[-1])
        if len(firsts) or not self._cells:
            new = reading.text(cells.take(firsts))
            self._cells.append(new)
            self.cost += _CELL_BYTES * len(new) + 2 * new.nbytes

    def result(self, narrow: bool = False) -> Scanned:
        """The column. Its parts are let go, so that they are not held twice."""
        cells = pa.concat_arrays(self._cells)
        codes = np.concatenate(self._codes, dtype=None if narrow else np.int32)
        column = Scanned(self._name, cells, self._tally.keys(), codes)
        del self._cells, self._codes, self._tally
        if self._list:
            column.offsets = Ragged.of(codes, np.concatenate(self.lengths)).offsets
            column.separator = self._list.separator
        return column


@dataclass
class Chunk:
    """Consecutive rows of one source. `cost` is the memory that working on them takes."""

    rows: int
    cost: int
    readers: dict[str, Callable[[], Scanned]]

    @classmethod
    def of(cls, rows: int, cost: int, columns: Iterable[Scanned]) -> "Chunk":
        """A chunk in memory."""
        return cls(rows, cost, {c.name: lambda c=c: c for c in columns})  # type: ignore[misc]

    def __getitem__(self, name: str) -> Scanned:
        return self.readers[name]()

    def checksum(self) -> int:
        """A CRC of all the cells."""
        value = 0
        for column in map(self.__getitem__, sorted(self.readers)):
            for part in (column.keys, column.codes.astype(np.int32, copy=False), column.offsets):
                value = zlib.crc32(b"" if part is None else part.data, value)
        return value

    def spill(self, spill_file: SpillFile) -> None:
        readers = in_parallel(lambda name: self[name].spill(spill_file), self.readers)
        self.readers = dict(zip(self.readers, readers, strict=True))


def _is_empty(cells: pa.Array) -> bool:
    return bool(reading.blank(cells[:200]).all() and reading.blank(cells).all())


def separators(
    source: Source, names: Sequence[str], declared: Collection[str], singles: Collection[str]
) -> dict[str, str | None]:
    """How each column's items are separated, or None for a column of single values.

    A column that is neither `declared` a list nor in `singles` is a list if its first cells are.
    """
    found: dict[str, str | None] = {name: "|" if name in declared else None for name in names}
    unsettled = [name for name in names if name not in singles]
    empty = True
    for batch in source.first_batches(names):
        empty = False
        for name in list(unsettled):
            with in_column(name):
                cells = batch[name]
                if reading.is_list(cells) or not _is_empty(cells):
                    found[name] = lists.separator_of(cells, name in declared, name, source.decimal)
                    unsettled.remove(name)
        if not unsettled:
            break
    if empty:
        raise DataError(f"There are no rows in {source.where}.")
    return found


def scan(
    batches: Iterable[Cells],
    columns: dict[str, str | None],
    advance: Callable[[int], None],
    most: float = math.inf,
) -> Iterator[Chunk]:
    """The rows in chunks that cost about `most`. `columns` is as `separators` gives it."""
    scanners: list[_Scanner] = []
    rows = 0
    cost = 0
    for batch in batches:
        scanners = scanners or [_Scanner(*column) for column in columns.items()]
        added = in_parallel(methodcaller("take_in", batch), scanners)[0]
        rows += added
        cost = sum(scanner.cost for scanner in scanners)
        advance(added)
        if cost >= most:
            yield Chunk.of(rows, cost, in_parallel(methodcaller("result", True), scanners))
            rows = 0
            scanners = []
    if rows:
        yield Chunk.of(rows, cost, in_parallel(_Scanner.result, scanners))


def scan_whole(
    source: Source,
    columns: dict[str, str | None],
    required: Sequence[str],
    advance: Callable[[int], None],
    most: float = math.inf,
) -> Chunk:
    """All the rows as one chunk. They must fill the columns `required`."""
    chunk = next(scan(source.filled_batches(list(columns), required), columns, advance, most), None)
    if chunk is None:
        raise DataError(f"There are no rows in {source.where}.")
    if chunk.cost >= most:
        raise DataError(
            f"A model of pairs holds its events in memory, and only {chunk.rows:,} of "
            f"{source.where} fit. Raise --memory, or use --model retriever, which streams them."
        )
    return chunk
