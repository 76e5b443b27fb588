"""Any source of rows, as batches of named Arrow columns."""

import glob
import itertools
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from leanrec.errors import DataError, OptionError
from leanrec.features.cells import Cells, blank, in_column, is_number, unmistakable
from leanrec.features.names import locate, plain, typed
from leanrec.io import delimited, frames, jsonlines, libfm
from leanrec.io.header import find_header
from leanrec.io.partitions import partitions, range_index
from leanrec.options import FileOptions
from leanrec.storage.atomic import check_writable

BATCH_ROWS = 65_536
_BATCH_CELLS = 2_600_000
PARQUET = {".parquet", ".pq", ".parq"}
JSON = {".jsonl", ".ndjson", ".json"}
_DATA = PARQUET | JSON | libfm.SUFFIXES | {".csv", ".tsv", ".tab"}

_log = logging.getLogger(__name__)


def suffix(path: Path) -> str:
    """The file ending that names the format, under any `.gz`."""
    return (path.with_suffix("") if delimited.is_gzip(path) else path).suffix.lower()


def is_data_name(name: str) -> bool:
    """Whether the text ends as the name of a data file does, or is the path of a folder or file."""
    ends_so = name.lower().removesuffix(".gz").endswith(tuple(_DATA))
    return ends_so or (Path(name).name != name and bool(glob.glob(name)))  # noqa: PTH207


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
            if suffix(path) in PARQUET:
                schema = pq.read_schema(path)
                self.names = schema.names
                self._types = schema.types
                rows = pq.read_metadata(path).num_rows
                self.imply({n: v for n, v in range_index(schema).items() if len(v) == rows})
            elif suffix(path) in JSON:
                self.names = jsonlines.names(path, self._encoding)
            else:
                lines = delimited.top_lines(path, self._encoding)
                first = next((line for line in lines if line.strip() and line[0] != "#"), "")
                told = dialect.sep or dialect.names
                self.sparse = suffix(path) in libfm.SUFFIXES or (
                    not told and libfm.looks_like(first)
                )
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
                f"{self.path} is not {self._encoding or 'UTF-8'} text. Name its encoding, as in "
                "--encoding latin-1, or give a CSV, Parquet or JSON Lines file."
            ) from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise DataError(f"Cannot read {self.path}: {error}") from None

    def _stored(self, picks: list[int], commas: Collection[int]) -> Iterator[pa.RecordBatch]:
        names = [self.names[pick] for pick in picks]
        rows = _batch_rows(len(picks))
        if self.header:
            label = _place(self._label, self.header.names) if self._label else None
            return delimited.read(self.path, self.header, picks, self._encoding, label)
        if self.sparse:
            return libfm.read(self.path, names, self._encoding)
        if suffix(self.path) in JSON:
            exact = [self.names[pick] for pick in commas]
            return jsonlines.read(self.path, names, self._encoding, rows, exact)
        file = pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20)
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


class _Frame:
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


def _place(name: str, names: Sequence[str]) -> int | None:
    """The position of the first column that may be called `name`, if there is one."""
    wanted = plain(name)
    return next((at for at, other in enumerate(names) if plain(other) == wanted), None)


def _usable(cells: pa.Array) -> pa.Array:
    kind = frames.without_views(cells.type)
    return cells if kind == cells.type else cells.cast(kind)


def _open(
    paths: list[Path],
    hints: Sequence[str],
    dialect: FileOptions,
    label: str | None,
    header: Sequence[str],
) -> list[_File]:
    opened = [_File(path, hints, dialect, label, header) for path in paths]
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


def _all_names(parts: Sequence[_File | _Frame]) -> list[str]:
    """The first part's columns, and then those that only later ones have."""
    names = list(parts[0].names)
    for part in parts[1:]:
        if part.names != names:
            known = set(map(plain, names))
            names += [name for name in part.names if plain(name) not in known]
    return names


class Source:
    """A file, a folder, a glob, a list of those, a frame or a list of dicts.

    `hints` are columns that it should have. A text file with no header has the columns `header`,
    with or without `label`. The validation files `without` are left out.

    Where text has decimal commas, a typed number must not be mistaken for it. `commas` names those
    columns; by default they are all or none, as `dialect` says.
    """

    def __init__(
        self,
        data: Any,
        hints: Sequence[str],
        dialect: FileOptions,
        label: str | None = None,
        header: Sequence[str] = (),
        without: Collection[Path] = (),
        commas: Collection[str] | None = None,
    ) -> None:
        self.decimal = dialect.decimal
        self._commas = commas
        self._paths: list[Path] = []
        self._parts: list[_File | _Frame]
        if paths := patterns(data):
            self._paths = _other_than([file for path in paths for file in files(path)], without)
            self._parts = [*_open(self._paths, hints, dialect, label, header)]
        else:
            self._parts = [_Frame(data)]
        self._parts = [part for part in self._parts if part.names] or self._parts[:1]
        self.names = _all_names(self._parts)
        self.where = self._parts[0].where
        if len(self._parts) > 1:
            self.where = ", ".join(map(str, paths))
        first = self._parts[0]
        self.kinds = first.kinds if isinstance(first, _File) else {}
        """The types that a RecBole header gives."""
        header_of_first = first.header if isinstance(first, _File) else None
        self.supplied_header: tuple[str, ...] = ()
        """The names of the columns, if the file does not give them."""
        if header_of_first and not header_of_first.line:
            self.supplied_header = tuple(first.names[: len(header_of_first.names)])

    @property
    def paths(self) -> list[Path]:
        """The files that are read. A frame has none."""
        return list(self._paths)

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return plain(name) in map(plain, self.names)

    def name(self, wanted: str) -> str:
        """The data's own spelling of a column's name."""
        return self.names[locate(wanted, self.names, self.where)]

    def common_type(self, name: str) -> pa.DataType | None:
        """A type that loses none of a column's cells, if the files do not all give it one type."""
        files = [part for part in self._parts if isinstance(part, _File)]
        places = [_place(name, file.names) for file in files]
        kinds = {f.type_of(at) for f, at in zip(files, places, strict=True) if at is not None}
        if len(kinds) < 2:
            return kinds.pop() if None in places and kinds else None
        if all(map(pa.types.is_signed_integer, kinds)):
            return pa.int64()
        return pa.float64() if all(map(pa.types.is_floating, kinds)) else pa.large_string()

    def _has_commas(self, name: str) -> bool:
        return self.decimal == "," if self._commas is None else name in self._commas

    def _plan(self, part: _File | _Frame, names: Sequence[str]) -> list[int | None]:
        """The part's position of each column, or None for one that only other files have."""
        lacking = []
        if part.names != self.names:
            own = set(map(plain, part.names))
            lacking = [name for name in names if plain(name) not in own and self.has(name)]
        if len(lacking) == len(names):  # it is no part of this log
            lacking = []
        return [None if n in lacking else locate(n, part.names, part.where) for n in names]

    def _read(self, part: _File | _Frame, names: Sequence[str]) -> Iterator[Cells]:
        plan = dict(zip(names, self._plan(part, names), strict=True))
        picks = sorted({pick for pick in plan.values() if pick is not None})
        exact = {pick for n, pick in plan.items() if self._has_commas(n) and pick is not None}
        for columns in part.read(picks, exact):
            if rows := len(columns[0]):
                found = dict(zip(picks, map(_usable, columns), strict=True))
                yield {
                    name: pa.nulls(rows) if pick is None else found[pick]
                    for name, pick in plan.items()
                }

    def _check(self, names: Sequence[str], required: Sequence[str]) -> list[_File | _Frame]:
        """The parts that hold rows, once it is known that each can give the columns."""
        parts = [part for part in self._parts if part.names]
        lacking = defaultdict(list)
        for part in parts:
            for name in required:
                locate(name, part.names, part.where)
            for name, pick in zip(names, self._plan(part, names), strict=True):
                if pick is None:
                    lacking[name].append(part.where)
        for name, where in lacking.items():
            others = f" and {len(where) - 1:,} more files" if len(where) > 1 else ""
            _log.warning("There is no column %r in %s%s: read as missing.", name, where[0], others)
        return parts

    def _batches(
        self, names: Sequence[str], required: Sequence[str], rank: int, world_size: int
    ) -> Iterator[tuple[Cells, str, np.ndarray]]:
        """A rank's batches, each with its file and its rows' numbers there.

        Ranks take turns at the files or, if there are too few of those, at the rows.
        """
        parts = self._check(names, required)
        mine = slice(rank, None, world_size)
        every = slice(None)
        own_parts, own_rows = (mine, every) if len(parts) >= world_size else (every, mine)
        for part in parts[own_parts]:
            done = 0
            for cells in self._read(part, names):
                size = len(cells[names[0]])
                rows = np.arange(size)[own_rows]
                if len(rows) == size:
                    yield cells, part.where, done + 1 + rows
                elif len(rows):
                    own = {name: values.take(rows) for name, values in cells.items()}
                    yield own, part.where, done + 1 + rows
                done += size

    def batches(self, names: Sequence[str]) -> Iterator[Cells]:
        """The columns called `names`, in the source's order of rows. No batch is empty."""
        return (cells for cells, _, _ in self._batches(names, (), 0, 1))

    def first_batches(self, names: Sequence[str]) -> Iterator[Cells]:
        """The first batch of each file."""
        for part in self._parts:
            if part.names:
                yield from itertools.islice(self._read(part, names), 1)

    def filled_batches(
        self, names: Sequence[str], required: Sequence[str], rank: int = 0, world_size: int = 1
    ) -> Iterator[Cells]:
        """`batches` without empty rows. Any other row must fill the columns `required`.

        These are for learning from, so their cells keep their meaning when turned into text.
        """
        for cells, where, numbers in self._batches(names, required, rank, world_size):
            for name in filter(self._has_commas, cells):
                if is_number(cells[name]) and not pa.types.is_integer(cells[name].type):
                    cells[name] = unmistakable(cells[name])
            for name in required:
                with in_column(name):
                    if not (gaps := blank(cells[name])).any():
                        continue
                    empty = np.logical_and.reduce([blank(values) for values in cells.values()])
                    if len(unfilled := numbers[gaps & ~empty]):
                        raise DataError(
                            f"row {unfilled[0]:,} of {where} has no value. Mend or remove it"
                        )
                cells = {name: values.filter(~empty) for name, values in cells.items()}
                numbers = numbers[~empty]
            if len(numbers):
                yield cells


def all_files(data: Any) -> list[Path]:
    """The files that rows come from, if they come from any."""
    return [file for pattern in patterns(data) for file in files(pattern)]
