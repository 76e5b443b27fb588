"""Any source of rows, as batches of named Arrow columns."""

import glob
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from leanrec.data import delimited, frames, jsonlines
from leanrec.data.cells import blank
from leanrec.data.names import locate, plain
from leanrec.errors import DataError, OptionError
from leanrec.options import FileOptions
from leanrec.storage.atomic import check_writable

Cells = dict[str, pa.Array]
BATCH_ROWS = 65_536
PARQUET, JSON = {".parquet", ".pq", ".parq"}, {".jsonl", ".ndjson", ".json"}
_DATA = PARQUET | JSON | {".csv", ".tsv", ".tab"}

_log = logging.getLogger(__name__)


@contextmanager
def in_column(name: str) -> Iterator[None]:
    """Add the column's name to a complaint about its cells."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Column {name!r}: {error}.") from None


def suffix(path: Path) -> str:
    """The file ending that names the format, under any `.gz`."""
    return (path.with_suffix("") if delimited.is_gzip(path) else path).suffix.lower()


def files(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that a path, a folder or a glob stands for, in the order of their names."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        found = [
            file
            for file in path.rglob("*")
            if file.is_file()
            and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
        data = [file for file in found if suffix(file) in _DATA] or found
        if left := sorted(set(found) - set(data)):
            _log.info("Not read, by its file ending: %s", ", ".join(file.name for file in left))
        if not data:
            raise DataError(f"The folder {pattern} holds no data files.")
        return sorted(data)
    if path.is_file():
        return [path]
    if path.exists():
        raise DataError(f"{pattern} is a pipe or a device. Save its rows to a file first.")
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
    if not matches:
        raise DataError(f"There is no file or folder {pattern}. Check the path.")
    return list(dict.fromkeys(file for match in matches for file in files(match)))


def _patterns(data: Any) -> list[Any]:
    """The paths that `data` gives, or none if it holds the rows themselves."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def check_output(path: Path, *inputs: Any) -> None:
    """Refuse an output that cannot be written, or that would replace one of the inputs."""
    check_writable(path)
    for pattern in (pattern for data in inputs for pattern in _patterns(data)):
        if path.exists() and any(map(path.samefile, files(pattern))):
            raise OptionError(f"{path} is also an input. Write to another file.")


class _File:
    """One file. `hints` are columns that its header should hold."""

    def __init__(self, path: Path, hints: Sequence[str], dialect: FileOptions) -> None:
        self.where, self._path, self._encoding = str(path), path, dialect.encoding
        self.header = None
        with self._reading():
            if suffix(path) in PARQUET:
                self.names: list[str] = pq.read_schema(path).names
            elif suffix(path) in JSON:
                self.names = jsonlines.names(path, self._encoding)
            else:
                self.header = delimited.find_header(path, hints, dialect.sep, self._encoding)
                self.names = self.header.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise DataError(
                f"{self.where} is not {self._encoding or 'UTF-8'} text. Name its encoding, as in "
                "--encoding latin-1, or give a CSV, Parquet or JSON Lines file."
            ) from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.where}: {error}") from None

    def read(self, picks: list[int]) -> Iterator[list[pa.Array]]:
        names = [self.names[pick] for pick in picks]
        with self._reading():
            if self.header:
                if self.header.titled:
                    _log.info("%s: took line %d as the header.", self.where, self.header.line)
                batches = delimited.read(self._path, self.header, picks, self._encoding)
            elif suffix(self._path) in JSON:
                batches = jsonlines.read(self._path, names, self._encoding, BATCH_ROWS)
            else:
                stream = pq.ParquetFile(self._path).iter_batches(BATCH_ROWS, columns=names)
                batches = (batch.select(names) for batch in stream)
            for batch in batches:
                yield batch.columns


class _Frame:
    """Rows in memory."""

    where = "the data"

    def __init__(self, data: Any) -> None:
        self.names, self._columns = frames.columns_of(data)

    def read(self, picks: list[int]) -> Iterator[list[pa.Array]]:
        columns = []
        for pick in picks:
            with in_column(self.names[pick]):
                columns.append(frames.column(self._columns[pick]))
        for start in range(0, len(columns[0]), BATCH_ROWS):
            parts = [column[start : start + BATCH_ROWS] for column in columns]
            yield [p.combine_chunks() if isinstance(p, pa.ChunkedArray) else p for p in parts]


class Source:
    """A file, a folder, a glob, a list of those, a frame or a list of dicts."""

    def __init__(self, data: Any, hints: Sequence[str], dialect: FileOptions) -> None:
        self._parts: list[_File | _Frame]
        if paths := _patterns(data):
            found = [file for path in paths for file in files(path)]
            self._parts = [_File(file, hints, dialect) for file in found]
        else:
            self._parts = [_Frame(data)]
        self._parts = [part for part in self._parts if part.names] or self._parts[:1]
        self.names, self.where = self._parts[0].names, self._parts[0].where
        if len(self._parts) > 1:
            self.where = ", ".join(map(str, paths))

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return plain(name) in map(plain, self.names)

    @property
    def is_text(self) -> bool:
        return all(isinstance(part, _File) and part.header for part in self._parts)

    def name(self, wanted: str) -> str:
        """The data's own spelling of a column's name."""
        return self.names[locate(wanted, self.names, self.where)]

    def batches(self, names: Sequence[str]) -> Iterator[Cells]:
        """The columns called `names`, in the source's order of rows. No batch is empty."""
        parts = [part for part in self._parts if part.names]
        plans = [[locate(name, part.names, part.where) for name in names] for part in parts]
        for part, plan in zip(parts, plans, strict=True):
            picks = sorted(set(plan))
            for columns in part.read(picks):
                by_pick = dict(zip(picks, columns, strict=True))
                if len(columns[0]):
                    yield {name: by_pick[pick] for name, pick in zip(names, plan, strict=True)}

    def filled_batches(
        self, names: Sequence[str], required: Sequence[str], strict: bool = True
    ) -> Iterator[Cells]:
        """`batches` without empty rows. If `strict`, any other row must fill `required`."""
        done = 0
        for cells in self.batches(names):
            rows = len(cells[names[0]])
            for name in required:
                with in_column(name):
                    if not (gaps := blank(cells[name])).any():
                        continue
                    empty = np.logical_and.reduce([blank(values) for values in cells.values()])
                    for row in np.flatnonzero(gaps & ~empty & strict)[:1]:
                        raise DataError(
                            f"row {done + row + 1:,} of {self.where} has no value. "
                            "Mend or remove it"
                        )
                cells = {name: values.filter(~empty) for name, values in cells.items()}
            done += rows
            if len(cells[names[0]]):
                yield cells
