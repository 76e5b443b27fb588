"""Finding a delimited file's separator and column names."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leanrec.errors import DataError
from leanrec.features.cells import NOT_A_NUMBER
from leanrec.features.names import plain
from leanrec.options import FileOptions
from leanrec.stores import (
    Location,
)

TITLE_LINES = 30
_SEPARATORS = ",\t;|"
_CRITEO = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_NUMBERED = re.compile(r"column[1-9]\d*")


@dataclass(frozen=True)
class Header:
    """A delimited file's column names, separator, and the number of the line that names them."""

    names: list[str]
    separator: str
    line: int
    """0 if the file has no header."""
    titled: bool
    spaced: bool
    """Whether a space follows every separator, as in `a, b, c`."""


def _split(line: str, separator: str) -> list[str]:
    line = line.lstrip("\ufeff").rstrip("\r\n")
    try:
        cells = next(
            csv.reader([line.replace(separator, "\0")], delimiter="\0", skipinitialspace=True), []
        )
    except csv.Error:
        return []
    return [cell.replace("\0", separator).strip() for cell in cells]


def _supplied(
    path: Location, first: Header, rows: list[list[str]], label: str | None, given: Sequence[str]
) -> list[str]:
    """Names for the columns of a file that has no header. A file may lack the label's."""
    count = len(first.names)
    if given:
        unlabelled = [name for name in given if name != label]
        if count not in (len(given), len(unlabelled)):
            raise DataError(
                f"{path} has no header and {count} columns, where {len(given)} were expected: "
                f"{', '.join(given)[:200]}. Name its columns with --names."
            )
        return list(given) if count == len(given) else unlabelled
    if first.separator == "\t" and count in (39, 40):
        names = list(_CRITEO[-count:])
    else:
        names = [f"column{at + 1}" for at in range(count)]
    classes = {row[0] for row in rows if row} <= {"0", "1", "-1", "+1"}
    elsewhere = not label or _NUMBERED.fullmatch(plain(label)) or (label.isdecimal() and int(label))
    if label and classes and not elsewhere and names[0] != "I1":
        names[0] = label
    return names


def _is_header(rows: list[list[str]], names: Sequence[str]) -> bool:
    """Whether the first row names its columns: it has words above numbers, or one of `names`."""
    if any(map(_NUMBER.fullmatch, rows[0])):
        return False
    full = [row for row in rows if len(row) == len(names)]
    for name, (top, *below) in zip(names, zip(*full, strict=True), strict=True):
        if top.lower() in NOT_A_NUMBER or top in below:
            continue
        if plain(top) == plain(name) or (below and all(map(_NUMBER.fullmatch, below))):
            return True
    return False


def _named(path: Location, lines: list[Header], label: str | None, given: Sequence[str]) -> Header:
    """The header of a file whose columns the user has named. `lines` are split in every way."""
    features = {plain(name) for name in given if name != label}
    for line in lines:
        telling = len(features) > 1 or line.line == lines[0].line
        if telling and features and features <= set(map(plain, line.names)):
            return line
    counts = len(given), len(features)
    firsts = [line for line in lines if line.line == lines[0].line]
    first = max(firsts, key=lambda line: (len(line.names) in counts, len(line.names)))
    if len(first.names) not in counts and "::" in first.names[0]:
        raise DataError(f"The first line of {path} has '::' between its values: give --sep ::")
    rows = [line.names for line in lines if line.separator == first.separator]
    names = _supplied(path, first, rows, label, given)
    return replace(first, names=names, line=first.line if _is_header(rows, names) else 0)


def find_header(
    path: Location,
    lines: Sequence[str],
    wanted: Sequence[str],
    dialect: FileOptions,
    label: str | None,
    given: Sequence[str],
) -> Header:
    """The first of the top `lines` that names the most `wanted` columns. Above it is a title.

    If none does, and the first line is data, the columns get the names `given`, or numbers.
    A separator or names in `dialect` come before all that the lines suggest.
    """
    separator = dialect.sep
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip("\ufeff \t\r\n")]
    if not filled:
        raise DataError(f"{path} is empty.")
    top_number, top_line = filled[0]
    headers = []
    for number, line in filled:
        for mark in [separator] if separator else _SEPARATORS:
            spaced = line.count(mark) == line.count(mark + " ") > 0
            headers.append(Header(_split(line, mark), mark, number, number > top_number, spaced))
    if dialect.names:
        return _named(path, headers, label, dialect.names)
    names = {plain(name) for name in wanted}

    def named(header: Header) -> int:
        # Numbers name columns only where they count them, as pandas writes.
        cells = [name for name in header.names if name]
        counting = len(cells) > 2 and cells == [str(at) for at in range(len(cells))]
        found = names & set(map(plain, cells))
        return len(found) if counting or not all(map(_NUMBER.fullmatch, found)) else 0

    def fit(header: Header) -> tuple[int, bool, int, int]:
        count = named(header)
        return count, count > 0 and len(header.names) > 1, -header.line, len(header.names)

    header = max(headers, key=fit)
    if named(header):
        return header
    line = top_line.strip("\ufeff\r\n")
    if not separator and ("::" in line or (len(header.names) == 1 and len(given) not in (1, 2))):
        mend = "give --sep ::" if "::" in line else "give --sep"
        raise DataError(
            f"No line at the top of {path} names the column {wanted[0]!r}. The first reads "
            f"{line[:80]!r}. If its separator is not a comma, tab, semicolon or bar, {mend}."
        )
    numbered = all(_NUMBERED.fullmatch(name) for name in names)
    if not (given or numbered or any(map(_NUMBER.fullmatch, header.names))):
        return header
    rows = [_split(line, header.separator) for _, line in filled]
    return replace(header, names=_supplied(path, header, rows, label, given), line=0)
