"""Rows of raw cells as `features.rows.PlainRows`, in blocks that fit the scratch memory."""

from typing import NamedTuple

import numpy as np
from numba import int64

from leanrec.kernels.bundle.cells import (
    ALL_SPACES,
    CELL,
    IDS,
    LIST,
    LISTS,
    MOST_BYTES,
    NFC_TEXT,
    NUMBERS,
    REFUSED,
    TEXT,
    TIMES,
    Reader,
    has_text,
    key_of,
    key_of_text,
    number_of,
    trimmed,
)
from leanrec.kernels.bundle.text import COMMA, LOWER_CASE
from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import array_at, take
from leanrec.kernels.ids.hashing import GOLDEN, MISSING

OK, BAD_ARGUMENT, TOO_LITTLE_MEMORY, BAD_VALUE, PAST_LIMIT, UNKNOWN_ITEM = range(6)
"""What a call returns, as the C header names it."""
MOST_ROWS = 2**31 - 1
_BLOCK = 16_384  # rows
_MOST_SCRATCH = 2**31  # bytes that are put to use, so that places fit an int32
_OPEN, _CLOSE, _SQUARE, _CURLY = b"()[{"


class Costs(NamedTuple):
    """Bytes of scratch memory that are enough for a call, and the most items in one list."""

    fixed: int
    row: int
    item: int
    most_items: int


@inline
def fail(error_at: int, code: int, row: int, column: int) -> int:
    """Fill the caller's `leanrec_error`, if there is one."""
    if error_at:
        error = array_at(error_at, 2, np.int64)
        error[0] = row
        error[1] = column
    return code


@inline
def check_rows(cells_at: int, rows: int, out_at: int, memory_at: int, error_at: int) -> int:
    """The code for the arguments of `leanrec_predict`."""
    if not 0 <= rows <= MOST_ROWS:
        return fail(error_at, PAST_LIMIT, -1, -1)
    return fail(
        error_at, BAD_ARGUMENT if rows and 0 in (cells_at, out_at, memory_at) else OK, -1, -1
    )


@inline
def fault_of(cell: np.void) -> int:
    """The code for a cell that was refused."""
    is_long = cell["kind"] in (TEXT, NFC_TEXT) and cell["size"] > MOST_BYTES
    return PAST_LIMIT if is_long else BAD_VALUE


@serial
def scratch_at(address: int, size: int) -> np.ndarray:
    """The caller's memory as `take` wants it. Its first bytes hold its bounds."""
    start = (address + 7) & -8
    scratch = array_at(start, 2, np.int64)
    scratch[0] = start + 16
    scratch[1] = address + min(size, _MOST_SCRATCH)
    return scratch


@inline
def _most_items(column: np.void, cell: np.void) -> int:
    """A lone number is counted with its row."""
    if cell["kind"] == LIST:
        return int64(cell["size"])
    count = 0
    if has_text(cell) and cell["size"]:
        count = 1
        for byte in array_at(cell["value"], cell["size"], np.uint8):
            count += byte == column["separator"]
    return count


@serial
def fitting(
    reader: Reader, costs: Costs, cells: np.ndarray, first: int, room: int, error_at: int
) -> tuple[int, int, int]:
    """A code, how many rows from `first` fit in `room` bytes, and how many items they hold."""
    room = min(room, _MOST_SCRATCH) - costs.fixed
    most = min(len(cells) - first, _BLOCK, room // costs.row)
    size = 0 if reader.counts[LISTS] else most
    items = 0
    while size < most:
        own = 0
        for at in range(len(reader.columns)):
            if reader.columns[at]["role"] == LISTS:
                count = _most_items(reader.columns[at], cells[first + size, at])
                if count > costs.most_items:
                    return fail(error_at, PAST_LIMIT, first + size, at), 0, 0
                own += count
        if (size + 1) * costs.row + (items + own) * costs.item > room:
            break
        size += 1
        items += own
    return OK if size > 0 else fail(error_at, TOO_LITTLE_MEMORY, first, -1), size, items


@inline
def _may_be_enclosed(text: np.ndarray, start: int, stop: int) -> bool:
    """As `[1, 2]`, `(1, 2)` and `array([1])` are, but not `(no genres listed)`."""
    if text[start] in (_SQUARE, _CURLY):
        return True
    if text[stop - 1] != _CLOSE:
        return False
    opens = text[start] == _OPEN
    for at in range(start, stop - 1):
        after = text[at + 1]
        if text[at] == _OPEN and after in (_SQUARE, _CURLY, _CLOSE, COMMA):
            return True
        if opens and after == COMMA:
            return True
    return opens and not 97 <= text[start + 1] | LOWER_CASE <= 122


@inline
def _read_list(reader: Reader, column: np.void, cell: np.void, keys: np.ndarray, done: int) -> int:
    """Write the keys of a list's items from `done` on. Gives where they end, or -1."""
    if has_text(cell):
        text = array_at(cell["value"], cell["size"], np.uint8)
        start, stop = trimmed(reader, text, 0, len(text), ALL_SPACES, True)
        if start < 0 or (start < stop and _may_be_enclosed(text, start, stop)):
            return -1
        for at in range(start, stop + (start < stop)):
            if at == stop or text[at] == column["separator"]:
                keys[done] = key_of_text(reader, column, text, start, at, cell["kind"], ALL_SPACES)
                if keys[done] == REFUSED:
                    return -1
                done += 1
                start = at + 1
        return done
    if cell["kind"] != LIST:
        keys[done] = key_of(reader, column, cell)
        return -1 if keys[done] == REFUSED else done + (keys[done] != MISSING)
    if cell["size"] and not cell["value"]:
        return -1
    for item in array_at(cell["value"], cell["size"], CELL):
        keys[done] = key_of(reader, column, item)
        if keys[done] == REFUSED:
            return -1
        done += 1
    return done


@serial
def read_rows(
    scratch: np.ndarray,
    reader: Reader,
    cells: np.ndarray,
    first: int,
    size: int,
    items: int,
    error_at: int,
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """A code, and the `keys`, `ends` and `numbers` of the rows that `fitting` has counted."""
    counts = reader.counts
    numeric = counts[NUMBERS] + counts[TIMES]
    keys = take(scratch, size * (counts[IDS] + counts[LISTS]) + items, np.int64)
    ends = take(scratch, size * (counts[IDS] + counts[LISTS]) + 1, np.int64)
    numbers = take(scratch, size * numeric, np.float64)
    ends[0] = done = 0
    id_cells = number_cells = np.uint64(0)
    for row in range(np.uint64(first), np.uint64(first + size)):
        for at in range(np.uint64(len(reader.columns))):
            column = reader.columns[at]
            cell = cells[row, at]
            if numeric and column["role"] >= NUMBERS:
                numbers[number_cells], is_read = number_of(reader, column, cell)
                number_cells += np.uint64(1)
            else:
                if counts[LISTS] and column["role"] == LISTS:
                    done = _read_list(reader, column, cell, keys, done)
                    is_read = done >= 0
                else:
                    key = keys[np.uint64(done)] = key_of(reader, column, cell)
                    is_read = key != REFUSED
                    done += 1
                id_cells += np.uint64(1)
                ends[id_cells] = done
            if not is_read:
                return fail(error_at, fault_of(cell), int64(row), int64(at)), keys, ends, numbers
    return OK, keys, ends, numbers


@inline
def slot_of(slots: np.ndarray, count: int, keys: np.ndarray, key: int) -> np.uint64:
    """Its place in a hash table of `count` slots. Each has 0, or 1 more than a place in `keys`."""
    slot = ((np.uint64(key) * GOLDEN) >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)
    while slots[slot] and keys[np.uint64(slots[slot] - 1)] != key:
        slot = (slot if slot else np.uint64(count)) - np.uint64(1)
    return slot


class Names(NamedTuple):
    """`count` texts from number `first`, among texts that each end in a zero."""

    text: np.ndarray
    first: int
    size: int


@serial
def name(names: Names, number: int) -> int:
    """The address of one of them, or 0."""
    if not 0 <= number < names.size:
        return 0
    at = 0
    number += names.first
    while number:
        number -= names.text[at] == 0
        at += 1
    return int64(names.text.ctypes.data) + at
