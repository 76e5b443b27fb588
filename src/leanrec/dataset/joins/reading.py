"""Reading `--join` tables, and giving each chunk of a log their columns.

A joined column is made when it is asked for, so a wide side table takes no memory for each row.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.dataset.scan import Chunk, Scanned, scan
from leanrec.errors import DataError, choices
from leanrec.features import cells as reading
from leanrec.features.cells import in_column
from leanrec.features.examples import Ragged
from leanrec.features.names import place_of
from leanrec.features.schema import Column, Inputs, Schema
from leanrec.io.sources import Source
from leanrec.kernels.ids.hashing import MISSING
from leanrec.options import FileOptions
from leanrec.storage.keyindex import KeyIndex

_log = logging.getLogger(__name__)


class Joined(NamedTuple):
    """A side table as a schema reads it. Its first row is that of an unknown key: all missing."""

    key: str
    keys: np.ndarray
    """Those of the other rows."""
    inputs: Inputs
    cells: Callable[[Sequence[str]], pa.Table]
    """The key and some columns, as a table that `--join` could read again."""


def _blank_row(column: Scanned) -> Scanned:
    cells = reading.text(pa.nulls(1))
    codes = np.zeros(int(column.offsets is None), np.int32)
    offsets = None if column.offsets is None else np.zeros(2, np.int64)
    return Scanned(column.name, cells, reading.keys(cells), codes, offsets, column.separator)


def _cells(column: Scanned) -> pa.Array:
    items = column.cells.take(column.codes)
    return items if column.offsets is None else pa.LargeListArray.from_arrays(column.offsets, items)


class SideSource:
    """One `--join` table. `read` it, `match` its keys, and then `attach` it."""

    def __init__(self, data: Any, log: Source, dialect: FileOptions, commas: Any) -> None:
        self.source = Source(data, log.names, dialect, commas=commas)
        self.where = "a --join table" if self.source.in_memory else self.source.where
        names = [name for name in self.source.names if name.strip()]
        if not names:
            raise DataError(f"There are no rows in {self.where}.")
        if len(shared := list(filter(log.has, names))) == 1:  # no other can be the key
            names.sort(key=lambda name: name not in shared)
        if not log.has(names[0]):
            raise DataError(
                f"The first column of {self.where} is its key, and {log.where} has no column "
                f"{names[0]!r}. Put the key first, under the log's name for it. "
                f"{choices(names[0], log.names)}"
            )
        self.key = log.name(names[0])
        self.names = [log.name(name) if log.has(name) else name for name in names[1:]]

    def read(self, columns: dict[str, str | None]) -> int:
        """Read some columns, each with its list separator. Gives a checksum."""
        columns = {self.key: None} | columns
        batches = self.source.filled_batches(list(columns), [self.key])
        if (chunk := next(scan(batches, columns, lambda rows: None), None)) is None:
            raise DataError(f"There are no rows in {self.where}.")
        self._chunk = chunk
        self._columns = {
            name: Scanned.join([_blank_row(chunk[name]), chunk[name]]) for name in list(columns)[1:]
        }
        return chunk.checksum()

    def match(self, key: Column, sample: Scanned, must: bool) -> None:
        """Read the keys as the log's are read. None may repeat, and perhaps some `must` match."""
        own = self._chunk[self.key]
        with in_column(self.key):
            self._keys = key.keys(own.cells)[0][own.codes]
        _, firsts, counts = np.unique(self._keys, return_index=True, return_counts=True)
        if len(repeated := np.sort(firsts[counts > 1])):
            raise DataError(
                f"{self.where} has duplicate keys: {self.key} "
                f"{own.cells[own.codes[repeated[0]]].as_py()[:40]!r} is in more than one row, "
                f"as are {len(repeated) - 1:,} others. Keep one row for each key."
            )
        self._key = key
        self._index = KeyIndex.build([self._keys], [False])
        self._rows = np.zeros(self._index.rows, np.int64)
        self._rows[self._index.find_in(0, self._keys)] = 1 + np.arange(len(self._keys))
        matched = float(np.mean(self._rows_of(sample) > 0))
        if must and not matched:
            theirs, ours = (one.cells[-1].as_py()[:40] for one in (sample, own))
            raise DataError(
                f"No {self.key} of the log matches a key of {self.where}: the log has such as "
                f"{theirs!r}, and the table {ours!r}. Write them alike in both."
            )
        if matched < 1:
            _log.log(
                logging.WARNING if matched < 0.5 else logging.INFO,
                "In %.3g%% of the log's rows, %s matches no key of %s.",
                100 * (1 - matched),
                self.key,
                self.where,
            )

    def _rows_of(self, keys: Scanned) -> np.ndarray:
        with in_column(self.key):
            return self._rows[self._index.find_in(0, self._key.keys(keys.cells)[0])][keys.codes]

    def _column(self, name: str, readers: dict[str, Callable[[], Scanned]], every: bool) -> Scanned:
        column = self._columns[name]
        rows = self._rows_of(readers[self.key]())
        if name in readers:  # a row's own value comes first
            own = readers[name]()
            has = (
                own.keys[own.codes] != MISSING if own.offsets is None else np.diff(own.offsets) > 0
            )
            rows = np.where(has, np.arange(len(rows)), len(rows) + rows)
            column = Scanned.join([own, column])
        return column.take(rows, np.arange(len(column.keys) * every))

    def attach(self, chunk: Chunk) -> None:
        """Give the chunk the table's columns."""
        own = dict(chunk.readers)
        chunk.readers |= {name: partial(self._column, name, own, False) for name in self._columns}

    def columns_for(self, sample: dict[str, Scanned]) -> dict[str, Scanned]:
        """The same for a sample, with even the cells that none of its rows has."""
        readers = Chunk.of(0, 0, sample.values()).readers
        return {name: self._column(name, readers, True) for name in self._columns}

    def joined(self, schema: Schema) -> Joined:
        """The columns that the schema has."""
        inputs: Inputs = {}
        for name, column in self._columns.items():
            if feature := schema.by_name.get(name):
                with in_column(name):
                    is_id = feature.role in ("categorical", "list")
                    cells = column.cells
                    values = (feature.keys(cells)[0] if is_id else feature.values(cells))[
                        column.codes
                    ]
                inputs[name] = values if column.offsets is None else Ragged(values, column.offsets)

        def table(names: Sequence[str]) -> pa.Table:
            return pa.table({name: _cells(self._chunk[name]) for name in (self.key, *names)})

        return Joined(self.key, self._keys, inputs, table)


def open_sides(tables: Sequence[Any], log: Source, dialect: FileOptions) -> list[SideSource]:
    """The tables, of which no two may have a column of the same name."""
    sides = [SideSource(table, log, dialect, None) for table in tables]
    taken = [side.key for side in sides]
    if repeated := [key for key in taken if taken.count(key) > 1]:
        raise DataError(f"Two --join tables have the key {repeated[0]!r}. Put them in one table.")
    for side in sides:
        if not side.names:
            raise DataError(f"--join needs columns beside the key, and {side.where} has none.")
        for name in side.names:
            if place_of(name, taken) is not None:
                raise DataError(
                    f"Column {name!r} of {side.where} is also in another --join table, or is the "
                    "key of one. Rename it."
                )
            taken.append(name)
    return sides
