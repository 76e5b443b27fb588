"""Any source of rows, as batches of named Arrow columns."""

import glob
import logging
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from leanrec.data import delimited, frames, jsonlines, libfm
from leanrec.data.cells import blank
from leanrec.data.header import find_header
from leanrec.data.names import locate, plain, typed
from leanrec.errors import DataError, OptionError
from leanrec.options import FileOptions
from leanrec.storage.atomic import check_writable
from leanrec.team import ALONE, Team

Cells = dict[str, pa.Array]
BATCH_ROWS, _BATCH_CELLS = 65_536, 2_600_000
PARQUET, JSON = {".parquet", ".pq", ".parq"}, {".jsonl", ".ndjson", ".json"}
_DATA = PARQUET | JSON | libfm.SUFFIXES | {".csv", ".tsv", ".tab"}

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


def patterns(data: Any) -> list[Any]:
    """The paths that `data` gives, or none if it holds the rows themselves."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def check_output(path: Path, *inputs: Any) -> None:
    """Refuse an output that cannot be written, or that would replace one of the inputs."""
    check_writable(path)
    for pattern in (pattern for data in inputs for pattern in patterns(data)):
        if path.exists() and any(map(path.samefile, files(pattern))):
            raise OptionError(f"{path} is also an input. Write to another file.")


def _other_than(found: list[Path], without: Collection[Path]) -> list[Path]:
    """The files that are none of those in `without`, by whatever path they are reached."""
    left_out = [file for file in found if any(map(file.samefile, without))]
    if len(left_out) == len(found):
        raise DataError(
            f"No file is left to train on: {left_out[0]} is also given for validation. "
            "Give other rows as --valid, or leave --valid out."
        )
    for file in left_out:
        _log.info("Not trained on, as it is given for validation: %s", file)
    return [file for file in found if file not in left_out]


def _ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The batches, each read on another thread while the one before is in use."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _batch_rows(columns: int) -> int:
    return min(BATCH_ROWS, _BATCH_CELLS // columns + 1)


class _File:
    """One file. `hints` are columns that its header should hold, and `header` stands in for one."""

    def __init__(
        self,
        path: Path,
        hints: Sequence[str],
        dialect: FileOptions,
        label: str | None,
        header: Sequence[str],
    ) -> None:
        self.where, self.path, self._encoding = str(path), path, dialect.encoding
        self.header, self.sparse, self.names = None, False, []
        self.kinds: dict[str, str] = {}
        with self.reading():
            if suffix(path) in PARQUET:
                self.names = pq.read_schema(path).names
            elif suffix(path) in JSON:
                self.names = jsonlines.names(path, self._encoding)
            else:
                lines = delimited.top_lines(path, self._encoding)
                first = next((line for line in lines if line.strip() and line[0] != "#"), "")
                self.sparse = suffix(path) in libfm.SUFFIXES or libfm.looks_like(first)
                if not self.sparse:
                    self.header = find_header(path, lines, hints, dialect.sep, label, header)
                    pairs = list(map(typed, self.header.names))
                    self.names = [name for name, _ in pairs]
                    self.kinds = {name: kind for name, kind in pairs if kind}
        if self.header and not self.header.line:
            self.where += " (it has no header: --names gives its columns names)"

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise DataError(
                f"{self.path} is not {self._encoding or 'UTF-8'} text. Name its encoding, as in "
                "--encoding latin-1, or give a CSV, Parquet or JSON Lines file."
            ) from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.path}: {error}") from None

    def read(self, picks: list[int]) -> Iterator[list[pa.Array]]:
        names, rows = [self.names[pick] for pick in picks], _batch_rows(len(picks))
        with self.reading():
            if self.header:
                batches = delimited.read(self.path, self.header, picks, self._encoding)
            elif self.sparse:
                batches = libfm.read(self.path, names, self._encoding)
            elif suffix(self.path) in JSON:
                batches = jsonlines.read(self.path, names, self._encoding, rows)
            else:
                file = pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20)
                stream = file.iter_batches(rows, columns=names)
                batches = (batch.select(names) for batch in stream)
            for batch in _ahead(batches):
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
        rows = _batch_rows(len(picks))
        for start in range(0, len(columns[0]), rows):
            parts = [column[start : start + rows] for column in columns]
            yield [p.combine_chunks() if isinstance(p, pa.ChunkedArray) else p for p in parts]


def _open(
    paths: list[Path],
    hints: Sequence[str],
    dialect: FileOptions,
    label: str | None,
    header: Sequence[str],
) -> list[_File]:
    opened = [_File(path, hints, dialect, label, dialect.names or header) for path in paths]
    if sparse := [file for file in opened if file.sparse]:
        with sparse[0].reading():
            names = libfm.names(
                [file.path for file in sparse], hints, label or "label", dialect.encoding
            )
        for file in sparse:
            file.names = names
    for file in opened:
        if file.header and file.header.titled:
            _log.info("%s: took line %d as the header.", file.path, file.header.line)
    return opened


class Source:
    """A file, a folder, a glob, a list of those, a frame or a list of dicts.

    `hints` are columns that it should have. A text file with no header has the columns `header`,
    with or without `label`. The validation files `without` are left out.
    """

    def __init__(
        self,
        data: Any,
        hints: Sequence[str],
        dialect: FileOptions,
        label: str | None = None,
        header: Sequence[str] = (),
        without: Collection[Path] = (),
    ) -> None:
        self._paths: list[Path] = []
        self._parts: list[_File | _Frame]
        if paths := patterns(data):
            self._paths = _other_than([file for path in paths for file in files(path)], without)
            self._parts = [*_open(self._paths, hints, dialect, label, header)]
        else:
            self._parts = [_Frame(data)]
        self._parts = [part for part in self._parts if part.names] or self._parts[:1]
        self.names, self.where = self._parts[0].names, self._parts[0].where
        if len(self._parts) > 1:
            self.where = ", ".join(map(str, paths))
        first = self._parts[0]
        self.kinds = first.kinds if isinstance(first, _File) else {}
        """The types that a RecBole header gives."""
        headless = isinstance(first, _File) and first.header and not first.header.line
        self.supplied_header = tuple(self.names) if headless else ()
        """The names of the columns, if the file does not give them."""

    @property
    def paths(self) -> list[Path]:
        """The files that are read. A frame has none."""
        return list(self._paths)

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return plain(name) in map(plain, self.names)

    @property
    def is_text(self) -> bool:
        return all(isinstance(part, _File) and part.header for part in self._parts)

    def name(self, wanted: str) -> str:
        """The data's own spelling of a column's name."""
        return self.names[locate(wanted, self.names, self.where)]

    def _batches(self, names: Sequence[str], team: Team) -> Iterator[tuple[Cells, str, np.ndarray]]:
        """A rank's batches, each with its file and its rows' numbers there.

        Ranks take turns at the files or, if there are too few of those, at the rows.
        """
        parts = [part for part in self._parts if part.names]
        plans = [[locate(name, part.names, part.where) for name in names] for part in parts]
        mine, every = slice(team.rank, None, team.size), slice(None)
        own_parts, own_rows = (mine, every) if len(parts) >= team.size else (every, mine)
        for part, plan in list(zip(parts, plans, strict=True))[own_parts]:
            picks, done = sorted(set(plan)), 0
            for columns in part.read(picks):
                rows = np.arange(len(columns[0]))[own_rows]
                numbers, done = done + 1 + rows, done + len(columns[0])
                if len(rows) < len(columns[0]):
                    columns = [column.take(rows) for column in columns]
                by_pick = dict(zip(picks, columns, strict=True))
                if len(rows):
                    yield dict(zip(names, map(by_pick.get, plan), strict=True)), part.where, numbers

    def batches(self, names: Sequence[str]) -> Iterator[Cells]:
        """The columns called `names`, in the source's order of rows. No batch is empty."""
        return (cells for cells, _, _ in self._batches(names, ALONE))

    def filled_batches(
        self, names: Sequence[str], required: Sequence[str], strict: bool = True, team: Team = ALONE
    ) -> Iterator[Cells]:
        """`batches` without empty rows. If `strict`, any other row must fill `required`."""
        for cells, where, numbers in self._batches(names, team):
            for name in required:
                with in_column(name):
                    if not (gaps := blank(cells[name])).any():
                        continue
                    empty = np.logical_and.reduce([blank(values) for values in cells.values()])
                    for row in numbers[gaps & ~empty & strict][:1]:
                        raise DataError(f"row {row:,} of {where} has no value. Mend or remove it")
                cells = {name: values.filter(~empty) for name, values in cells.items()}
                numbers = numbers[~empty]
            if len(numbers):
                yield cells
