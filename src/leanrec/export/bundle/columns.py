"""A schema's rules for reading cells, as `kernels.bundle.cells` takes them."""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from leanrec.features import durations, epochs, ids
from leanrec.features.cells import NOT_A_NUMBER
from leanrec.features.schema import Column, Schema
from leanrec.kernels.bundle import cells
from leanrec.kernels.bundle.text import WORD_BASE, Words

_ROLES = {
    "categorical": cells.IDS,
    "list": cells.LISTS,
    "numeric": cells.NUMBERS,
    "time": cells.TIMES,
}
_WORDS = {
    **dict.fromkeys(NOT_A_NUMBER, np.nan),
    "true": 1,
    "false": 0,
    **{sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")},
}
_HOLDS = {"duration": cells.DURATIONS, "interval": cells.INTERVALS}
_UNITS = {
    word: size
    for pattern, size in durations.UNITS.items()
    for spelling in pattern.split("|")
    for word in (spelling.removesuffix("s?"), spelling.removesuffix("?"))
    if word.isascii()
}


def _is_accent(letter: str) -> bool:
    """As `ids.tidy` finds them."""
    return unicodedata.category(letter)[0] == "M" or "\u1160" <= letter <= "\u11ff"


@cache
def _bounds(is_among: Callable[[str], bool]) -> np.ndarray:
    """The code points at which the answer changes."""
    among = np.fromiter(map(is_among, map(chr, range(sys.maxunicode + 1))), bool)
    return np.flatnonzero(np.diff(among, prepend=False))


def _described(column: Column) -> tuple[int, ...]:
    points = column.may_group_with_points
    commas = column.decimal != ","
    return (
        _ROLES[column.role],
        _HOLDS.get(column.holds or "", cells.OTHERS),
        ids.rule(column.holds, column.whole),
        cells.USUAL_SPACES if ids.is_tidied(column.holds) else cells.KEEP_SPACES,
        column.reads_numbers,
        column.whole,
        points + 2 * commas,
        ord(column.separator),
        epochs.FORMS[column.compact],
        column.per_second or 0,
    )


def _words(meanings: dict[str, float]) -> Words:
    keys = [
        reduce(lambda key, letter: key * WORD_BASE + letter, one.encode(), 0) for one in meanings
    ]
    wrapped = np.array([key % 2**64 for key in keys], np.uint64).view(np.int64)
    return Words(wrapped, np.array(list(meanings.values()), float))


def reader(schema: Schema) -> cells.Reader:
    """For rows whose cells are in the order of the schema's columns."""
    columns = np.array(list(map(_described, schema.columns)), cells.COLUMN)
    single, lists, numbers, times = np.bincount(columns["role"], minlength=len(_ROLES)).tolist()
    return cells.Reader(
        columns,
        (single, lists, numbers, times),
        _bounds(str.isspace),
        _bounds(_is_accent),
        _words(_WORDS),
        _words(_UNITS if cells.DURATIONS in columns["holds"] else {}),
        int(cells.INTERVALS in columns["holds"]),
    )
