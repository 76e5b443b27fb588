"""One part of a source, a file of any format or a frame, read by column position."""

import logging
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from leanrec.errors import DataError
from leanrec.features.cells import in_column
from leanrec.features.names import place_of, plain, typed
from leanrec.io import delimited, frames, jsonlines, libfm
from leanrec.io.header import find_header
from leanrec.io.partitions import partitions, range_index
from leanrec.io.paths import DATA, JSON, LIBFM, PARQUET, suffix
from leanrec.options import FileOptions
from leanrec.stores import (
    Location,
    StoreError,
)

BATCH_ROWS = 65_536
_BATCH_CELLS = 2_600_000
_PARQUET_START = b"PAR1\x15"  # its mark, and the byte with which each of its headers opens

_log = logging.getLogger(__name__)


def _ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The batches, each read on another thread while the one before is in use."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _batch_rows(columns: int) -> int:
    return min(BATCH_ROWS, _BATCH_CELLS // columns + 1)


def _parquet(path: Location) -> Any:
    """What Arrow reads. It jumps from column to column, and has buffers of its own."""
    return path if isinstance(path, Path) else path.open(buffering=0)


def _format(path: Location, dialect: FileOptions) -> Literal["parquet", "json", "text"]:
    """By the file's ending or, where that names none, as for Hive's `000000_0`, by its start."""
    ending = suffix(path)
    if ending in DATA:
        return "parquet" if ending in PARQUET else "json" if ending in JSON else "text"
    with path.open("rb", buffering=0) as stream:
        if stream.read(len(_PARQUET_START)) == _PARQUET_START:
            return "parquet"
    with delimited.open_text(path, dialect.encoding) as stream:
        is_json = jsonlines.looks_like(stream.readline(4096))
    return "json" if is_json and not (dialect.sep or dialect.names) else "text"


class File:
    """One file. `hints` are columns that its header should hold, and `header` stands in for one."""

    def __init__(
        self,
        path: Location,
        hints: Sequence[str],
        dialect: FileOptions,
        label: str | None,
        header: Sequence[str],
    ) -> None:
        self.where = str(path)
        self.path = path
        self._encoding = dialect.encoding
        self.header = None
        self.sparse = False
        self.names = []
        self.kinds: dict[str, str] = {}
        self.implied: dict[str, str | range] = {}
        """The last of `names`, which are not among the file's cells."""
        self._label = label
        self._types: list[pa.DataType] = []
        with self.reading():
            self._format = _format(path, dialect)
            if self._format == "parquet":
                source = _parquet(path)
                schema = pq.read_schema(source)
                self.names = schema.names
                self._types = schema.types
                rows = pq.read_metadata(source).num_rows
                self.imply({n: v for n, v in range_index(schema).items() if len(v) == rows})
            elif self._format == "json":
                self.names = jsonlines.names(path, self._encoding)
            else:
                lines = delimited.top_lines(path, self._encoding)
                first = next((line for line in lines if line.strip() and line[0] != "#"), "")
                told = dialect.sep or dialect.names
                self.sparse = suffix(path) in LIBFM or (not told and libfm.looks_like(first))
                if not self.sparse:
                    self.header = find_header(path, lines, hints, dialect, label, header)
                    pairs = list(map(typed, self.header.names))
                    self.names = [name for name, _ in pairs]
                    self.kinds = {name: kind for name, kind in pairs if kind}
        if self.header and not self.header.line:
            self.where += " (it has no header: --names gives its columns names)"

    def imply(self, columns: Mapping[str, str | range]) -> None:
        """Add the columns that the file does not hold itself."""
        own = set(map(plain, self.names))
        new = {name: value for name, value in columns.items() if own and plain(name) not in own}
        self.implied |= new
        self.names = [*self.names, *new]

    def type_of(self, pick: int) -> pa.DataType:
        if pick < len(self._types):
            return frames.without_views(self._types[pick])
        numbered = isinstance(self.implied.get(self.names[pick]), range)
        return pa.int64() if numbered else pa.large_string()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise DataError(
                f"{self.path} is not {self._encoding or 'UTF-8'} text. If it is text, name its "
                "encoding, as in --encoding latin-1 or utf-16. Unpack an archive, and save a "
                "spreadsheet or any other format as CSV, Parquet or JSON Lines."
            ) from None
        except StoreError as error:
            raise DataError(str(error)) from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.path}: {error}") from None

    def _stored(self, picks: list[int], commas: Collection[int]) -> Iterator[pa.RecordBatch]:
        names = [self.names[pick] for pick in picks]
        rows = _batch_rows(len(picks))
        if self.header:
            label = place_of(self._label, self.header.names) if self._label else None
            return delimited.read(self.path, self.header, picks, self._encoding, label)
        if self.sparse:
            return libfm.read(self.path, names, self._encoding)
        if self._format == "json":
            exact = [self.names[pick] for pick in commas]
            return jsonlines.read(self.path, names, self._encoding, rows, exact)
        file = pq.ParquetFile(_parquet(self.path), pre_buffer=False, buffer_size=1 << 20)
        return (batch.select(names) for batch in file.iter_batches(rows, columns=names))

    def read(self, picks: list[int], commas: Collection[int]) -> Iterator[list[pa.Array]]:
        """The columns at the ascending positions `picks`."""
        stored = [pick for pick in picks if pick < len(self.names) - len(self.implied)]
        implied = [self.implied[self.names[pick]] for pick in picks[len(stored) :]]
        done = 0
        with self.reading():
            for batch in _ahead(self._stored(stored or [0], commas)):
                columns = batch.columns[: len(stored)]
                for value in implied:
                    if isinstance(value, range):
                        columns.append(pa.array(value[done : done + len(batch)], pa.int64()))
                    else:
                        columns.append(pa.repeat(pa.scalar(value, pa.large_string()), len(batch)))
                done += len(batch)
                yield columns


class Frame:
    """Rows in memory."""

    where = "the data"

    def __init__(self, data: Any) -> None:
        names, columns = frames.columns_of(data)
        index = frames.index_of(data)
        self.names = [*names, *index]
        self._columns = [*columns, *index.values()]

    def read(self, picks: list[int], commas: Collection[int]) -> Iterator[list[pa.Array]]:
        columns = []
        for pick in picks:
            with in_column(self.names[pick]):
                columns.append(frames.column(self._columns[pick], pick in commas))
        rows = _batch_rows(len(picks))
        for start in range(0, len(columns[0]), rows):
            parts = [column[start : start + rows] for column in columns]
            yield [p.combine_chunks() if isinstance(p, pa.ChunkedArray) else p for p in parts]


def open_files(
    paths: list[Location],
    hints: Sequence[str],
    dialect: FileOptions,
    label: str | None,
    header: Sequence[str],
) -> list[File]:
    """The files, with the columns that only all of them together can show."""
    opened = [File(path, hints, dialect, label, header) for path in paths]
    if sparse := [file for file in opened if file.sparse]:
        with sparse[0].reading():
            names = libfm.names(
                [file.path for file in sparse], hints, label or "label", dialect.encoding
            )
        for file in sparse:
            file.names = names
    for file, values in zip(opened, partitions(paths, hints), strict=True):
        file.imply(values)
        if file.header and file.header.titled:
            _log.info("%s: took line %d as the header.", file.path, file.header.line)
    return opened
