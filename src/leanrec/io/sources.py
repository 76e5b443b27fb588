"""Any source of rows, as batches of named Arrow columns."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features.cells import Cells, blank, in_column, is_number, unmistakable
from leanrec.features.names import locate, place_of, places_of, plain
from leanrec.io import frames
from leanrec.io.parts import File, Frame, open_files
from leanrec.io.paths import all_files, patterns
from leanrec.options import FileOptions
from leanrec.stores import (
    Location,
    same_file,
    shown,
)

_log = logging.getLogger(__name__)


def _other_than(found: list[Location], without: Collection[Location]) -> list[Location]:
    """The files that are none of those in `without`, by whatever path they are reached."""
    left_out = [file for file in found if any(same_file(file, other) for other in without)]
    if len(left_out) == len(found):
        raise DataError(
            f"No file is left to train on: {left_out[0]} is also given for validation. "
            "Give other rows as --valid, or leave --valid out."
        )
    for file in left_out:
        _log.info("Not trained on, as it is given for validation: %s", file)
    return [file for file in found if file not in left_out]


def _usable(cells: pa.Array) -> pa.Array:
    kind = frames.without_views(cells.type)
    return cells if kind == cells.type else cells.cast(kind)


def _empty_rows(cells: Cells) -> np.ndarray:
    empty = np.ones(len(next(iter(cells.values()))), bool)
    for values in cells.values():
        if empty.any():
            empty &= blank(values)
    return empty


def _all_names(parts: Sequence[File | Frame]) -> list[str]:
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
        without: Collection[Location] = (),
        commas: Collection[str] | None = None,
    ) -> None:
        self.decimal = dialect.decimal
        self._commas = commas
        self._parts: list[File | Frame]
        if paths := patterns(data):
            found = _other_than(all_files(paths), without)
            self._parts = [*open_files(found, hints, dialect, label, header)]
        else:
            self._parts = [Frame(data)]
        self._parts = [part for part in self._parts if part.names] or self._parts[:1]
        self.names = _all_names(self._parts)
        first = self._parts[0]
        self.in_memory = not paths
        self.where = first.where if len(self._parts) == 1 else ", ".join(map(shown, paths))
        self.kinds = first.kinds if isinstance(first, File) else {}
        """The types that a RecBole header gives."""
        self.supplied_header: tuple[str, ...] = ()
        """The names of the columns, if the file does not give them."""
        if isinstance(first, File) and first.header and not first.header.line:
            self.supplied_header = tuple(first.names[: len(first.header.names)])

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return place_of(name, self.names) is not None

    def name(self, wanted: str) -> str:
        """The data's own spelling of a column's name."""
        return self.names[locate(wanted, self.names, self.where)]

    def common_type(self, name: str) -> pa.DataType | None:
        """A type that loses none of a column's cells, if the files do not all give it one type."""
        files = [part for part in self._parts if isinstance(part, File)]
        places = [place_of(name, file.names) for file in files]
        kinds = {f.type_of(at) for f, at in zip(files, places, strict=True) if at is not None}
        if len(kinds) < 2:
            return kinds.pop() if None in places and kinds else None
        if all(map(pa.types.is_signed_integer, kinds)):
            return pa.int64()
        return pa.float64() if all(map(pa.types.is_floating, kinds)) else pa.large_string()

    def _has_commas(self, name: str) -> bool:
        return self.decimal == "," if self._commas is None else name in self._commas

    def _plan(self, part: File | Frame, names: Sequence[str]) -> list[int | None]:
        """The part's position of each column, or None for one that only other files have."""
        lacking = []
        if part.names != self.names:
            own = set(map(plain, part.names))
            lacking = [name for name in names if plain(name) not in own and self.has(name)]
        if len(lacking) == len(names):  # it is no part of this log
            lacking = []
        present = [name for name in names if name not in lacking]
        places = dict(zip(present, places_of(present, part.names, part.where), strict=True))
        return list(map(places.get, names))

    def _read(self, part: File | Frame, names: Sequence[str]) -> Iterator[Cells]:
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

    def _check(self, names: Sequence[str], required: Sequence[str]) -> list[File | Frame]:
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
                    empty = _empty_rows(cells)
                    if len(unfilled := numbers[gaps & ~empty]):
                        raise DataError(
                            f"row {unfilled[0]:,} of {where} has no value. Mend or remove it"
                        )
                cells = {name: values.filter(~empty) for name, values in cells.items()}
                numbers = numbers[~empty]
            if not required:
                filled = ~_empty_rows(cells)
                cells = (
                    cells if filled.all() else {n: one.filter(filled) for n, one in cells.items()}
                )
                numbers = numbers[filled]
            if len(numbers):
                yield cells
