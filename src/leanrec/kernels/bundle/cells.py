"""One raw cell as a key or a number, by the rules of `features.ids` and `features.cells`.

A spelling to which those give a meaning of their own, such as `1,051` among IDs, is refused.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from leanrec.kernels.bundle.text import (
    COMMA,
    LETTER_E,
    LOWER_CASE,
    MINUS,
    PLUS,
    POINT,
    SPACE,
    ZERO,
    Words,
    byte_at,
    decimal,
    digits_end,
    duration_seconds,
    iso_seconds,
    meaning,
)
from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import array_at, on_stack
from leanrec.kernels.ids.hashing import AS_WRITTEN, MISSING, PADDING, by_rule, text_key
from leanrec.kernels.ids.moments import NO_FORM, moment

NOTHING, TEXT, INTEGER, NUMBER, LIST, NFC_TEXT = range(6)
CELL = np.dtype(
    {
        "names": ["kind", "size", "value", "number"],
        "formats": [np.int32, np.uint32, np.int64, np.float64],
        "offsets": [0, 4, 8, 8],
    }
)
"""`leanrec_cell` of the C header. The `value` of text or of a list is its address."""
IDS, LISTS, NUMBERS, TIMES = range(4)
OTHERS, DURATIONS, INTERVALS = range(3)
COLUMN = np.dtype(
    [(name, np.int32) for name in ("role", "holds", "rule", "tidied", "numbers", "whole")]
    + [(name, np.int32) for name in ("grouping", "separator", "form", "unit")]
)
"""What `features.schema.Column` says of how to read a cell. `grouping` is as `decimal` takes it."""
MOST_BYTES = 2**20
"""Of one cell's text."""
REFUSED = PADDING
"""In place of a key."""
KEEP_SPACES, USUAL_SPACES, ALL_SPACES = range(3)
_BAR, _SEMICOLON, _ROUND_END, _SQUARE_END = b"|;)]"


class Reader(NamedTuple):
    """A model's columns, and what its cells are compared with."""

    columns: np.ndarray
    counts: tuple[int, int, int, int]
    """How many columns have each role. Code that no column needs is left out of the bundle."""
    spaces: np.ndarray
    """Sorted code points, at each of which white space starts or stops."""
    accents: np.ndarray
    """The same for the marks that NFC may compose."""
    words: Words
    """Such as `true`, `inf` and `N/A`."""
    units: Words
    """Of durations, if any column holds those."""
    has_intervals: int


@inline
def _is_among(point: int, bounds: np.ndarray) -> bool:
    at = 0
    while at < len(bounds) and bounds[at] <= point:
        at += 1
    return at % 2 == 1


@inline
def _code_point(text: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """The one at `at`, or -1 if the bytes are not UTF-8, and where the next starts."""
    point = int64(text[at])
    if point < 128:
        return point, at + 1
    if not 0xC2 <= point <= 0xF4:
        return -1, stop
    size = 2 + (point >= 0xE0) + (point >= 0xF0)
    point &= 127 >> size
    for later in range(at + 1, at + size):
        byte = byte_at(text, later, stop)
        if byte >> 6 != 2:
            return -1, stop
        point = point << 6 | byte & 63
    return point, at + size


@serial
def trimmed(
    reader: Reader, text: np.ndarray, start: int, stop: int, spaces: int, accents: bool
) -> tuple[int, int]:
    """The bounds of the text without `spaces` around it.

    They are -1 unless it is UTF-8, with no loose accent or else with `accents` allowed.
    """
    first = last = at = start
    while at < stop:
        if SPACE < text[np.uint64(at)] < 127:
            last = at = at + 1
            continue
        point, end = _code_point(text, at, stop)
        if point < 0 or (not accents and _is_among(point, reader.accents)):
            return -1, -1
        is_usual = spaces == USUAL_SPACES and point in (9, 10, 13, 32, 160)
        if not (is_usual or (spaces == ALL_SPACES and _is_among(point, reader.spaces))):
            last = end
        elif first == at:
            first = last = end
        at = end
    return first, last


@inline
def has_text(cell: np.void) -> bool:
    """Whether the cell is text that is within the limit."""
    is_text = cell["kind"] in (TEXT, NFC_TEXT) and cell["size"] <= MOST_BYTES
    return is_text and (cell["value"] != 0 or cell["size"] == 0)


@inline
def _may_be_respelled(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether it has a mark that numbers or lists of them have, and no letter but an `e`."""
    marked = False
    for at in range(start, stop):
        byte = text[at]
        small = byte | LOWER_CASE
        if (97 <= small <= 122 and small != LETTER_E) or (byte > 0xC2 and byte != 0xE2):
            return False
        marked |= byte in (POINT, COMMA, PLUS, SPACE, _BAR, _SEMICOLON) or byte > 127
    return marked


@inline
def _key_of_number(column: np.void, number: float) -> int:
    """A fraction's key is that of its shortest digits, which only the caller can write."""
    if abs(number) < 2**53 and number == np.floor(number):
        return by_rule(int64(number), column["rule"])
    return MISSING if np.isnan(number) else REFUSED


@inline
def _duration(reader: Reader, text: np.ndarray, start: int, stop: int) -> tuple[float, bool]:
    value, is_word = meaning(reader.words, text, start, stop)
    if is_word:
        return value, np.isnan(value)
    return duration_seconds(reader.units, text, start, stop)


@serial
def _key_of_interval(column: np.void, text: np.ndarray, start: int, stop: int) -> int:
    """pandas writes `(0, 3]` as `(0.0, 3.0]` when a value is missing."""
    shorter = on_stack()
    size = 0
    while start < stop:
        ends = byte_at(text, start + 2, stop) in (COMMA, _ROUND_END, _SQUARE_END)
        start += 2 * (ends and text[start] == POINT and text[start + 1] == ZERO)
        if size == len(shorter):
            return REFUSED
        shorter[size] = text[start]
        size += 1
        start += 1
    return text_key(shorter, 0, size, column["rule"])


@serial
def key_of_text(
    reader: Reader, column: np.void, text: np.ndarray, start: int, stop: int, kind: int, spaces: int
) -> int:
    """The key of an ID in a cell of this `kind`, or REFUSED."""
    accents = kind == NFC_TEXT or not column["tidied"]
    start, stop = trimmed(reader, text, start, stop, spaces, accents)
    if start < 0:
        return REFUSED
    if len(reader.units.keys) and column["holds"] == DURATIONS:
        seconds, is_read = _duration(reader, text, start, stop)
        return _key_of_number(column, seconds) if is_read else REFUSED
    if reader.has_intervals and column["holds"] == INTERVALS:
        return _key_of_interval(column, text, start, stop)
    must_be_small = False
    if column["numbers"]:
        first = start + (byte_at(text, start, stop) == MINUS)
        point = digits_end(text, first, stop)
        has_point = first < point < stop - 1 and text[point] == POINT
        if has_point and digits_end(text, point + 1, stop) == stop:
            may_group = stop == point + 4 and point - first <= 3 and text[first] != ZERO
            if stop == point + 4 and column["grouping"] & 1:
                return REFUSED
            while stop > point + 2 and text[stop - 1] == ZERO:
                stop -= 1
            must_be_small = text[stop - 1] == ZERO or (may_group and column["whole"] != 0)
        elif point < stop and _may_be_respelled(text, start, stop):
            return REFUSED
    key = text_key(text, start, stop, column["rule"])
    return REFUSED if must_be_small and not -(2**53) < key < 2**53 else key


@inline
def key_of(reader: Reader, column: np.void, cell: np.void) -> int:
    """The key of one ID, or REFUSED."""
    kind = cell["kind"]
    is_duration = len(reader.units.keys) > 0 and column["holds"] == DURATIONS
    if kind == INTEGER and cell["value"] > MISSING and not is_duration:
        return by_rule(cell["value"], column["rule"])
    if has_text(cell):
        text = array_at(cell["value"], cell["size"], np.uint8)
        return key_of_text(reader, column, text, 0, len(text), kind, column["tidied"])
    if kind == NOTHING or (kind == NUMBER and np.isnan(cell["number"])):
        return MISSING
    is_minus_zero = cell["value"] == PADDING
    if kind != NUMBER or is_minus_zero or is_duration or column["rule"] == AS_WRITTEN:
        return REFUSED
    return _key_of_number(column, cell["number"])


@inline
def number_of(reader: Reader, column: np.void, cell: np.void) -> tuple[float, bool]:
    """A numeric column's value or a time's seconds, and whether the cell could be read."""
    is_time = reader.counts[TIMES] > 0 and column["role"] == TIMES
    is_duration = len(reader.units.keys) > 0 and column["holds"] == DURATIONS
    kind = cell["kind"]
    value = np.nan
    is_read = kind in (NOTHING, INTEGER, NUMBER)
    if kind == INTEGER:
        value = float(cell["value"])
    elif kind == NUMBER:
        value = cell["number"]
    elif has_text(cell):
        text = array_at(cell["value"], cell["size"], np.uint8)
        start, stop = trimmed(reader, text, 0, len(text), ALL_SPACES, True)
        if start < 0:
            return value, False
        if is_duration:
            return _duration(reader, text, start, stop)
        value, is_read = decimal(text, start, stop, column["grouping"])
        if not is_read:
            value, is_read = meaning(reader.words, text, start, stop)
            if is_time and not (is_read and np.isnan(value)):
                return iso_seconds(text, start, stop)
    if is_time and is_read:
        value, doubt = moment(value, int64(column["form"]), int64(column["unit"]))
        is_read = doubt == NO_FORM
    return value, is_read and (np.isnan(value) or not is_duration)  # a bare number has no unit
