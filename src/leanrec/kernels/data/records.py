"""Splitting delimited text into columns, with the checks that no fast parser makes in full.

One pass finds where the cells end, from a bit mask of WINDOW bytes at a time. A second copies the
wanted columns out, in Arrow's layout. `text` must go on for WINDOW line feeds past the `size` bytes
that count.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import inline, serial, share
from leanrec.kernels.compiler.simd import (
    BYTES,
    WINDOW,
    cell_ends,
    claim,
    copy_bytes,
    ones,
    prefetch,
)

WELL_FORMED = 0
BAD_QUOTE = -1
_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_ROWS = 64  # that are copied together, so that their text stays in cache


@inline
def _past_quotes(text: np.ndarray, at: int, size: int) -> tuple[int, int]:
    """Where the quoted value that opens at `at` ends, and how many line feeds it holds."""
    at += 1
    lines = 0
    while at < size and (text[at] != _QUOTE or text[at + 1] == _QUOTE):
        lines += text[at] == _LF
        at += 1 + (text[at] == _QUOTE)
    return at + 1, lines


@serial
def find_cells(
    text: np.ndarray, size: int, separator: int, bounds: np.ndarray
) -> tuple[int, int, int, int]:
    """Walk the whole records at the start of `text`, until `bounds` is full.

    Cell `c` of record `r` starts at `bounds[r, c]`, and ends one byte before the next does.
    Returns how many records are well formed, where they end, how many lines they span, and what
    stopped the walk: WELL_FORMED for nothing, BAD_QUOTE, or the next one's wrong number of fields.
    """
    fields = bounds.shape[1] - 1
    rows = done = lines = inner_lines = found = at = 0
    window = 0
    ends = cell_ends(text, 0, separator)
    while rows < len(bounds):
        bounds[uint64(rows), uint64(min(found, fields))] = at
        if text[uint64(at)] == _QUOTE:
            at, inner = _past_quotes(text, at, size)
            if at >= size:
                break
            window = at
            ends = cell_ends(text, at, separator)
            inner_lines += inner
            if not ends & uint64(1):
                return rows, done, lines, BAD_QUOTE
        while not ends:
            window += WINDOW
            ends = cell_ends(text, window, separator)
        below = ends - uint64(1)  # the lowest bit of `ends` is the next end: find it, and clear it
        at = window + int64(ones(below & ~ends))
        ends &= below
        if at >= size:
            break
        found += 1
        at += 1
        if text[uint64(at - 1)] == separator:
            continue
        if text[at - 1] == _CR and at == size:  # its line feed may be in the next block
            break
        if found == fields:
            bounds[rows, fields] = at
            rows += 1
        elif text[done:at].max() > _SPACE:  # a blank line is no record of several fields
            return rows, done, lines, found
        if text[at - 1] == _CR and text[at] == _LF:
            window = at = at + 1
            ends = cell_ends(text, at, separator)
        done = at
        lines += inner_lines + 1
        inner_lines = 0
        found = 0
    return rows, done, lines, WELL_FORMED


@inline
def _unquote(text: np.ndarray, at: int, stop: int, out: np.ndarray, to: int) -> int:
    while at < stop:
        out[to] = text[at]
        at += 1 + (text[at] == _QUOTE)
        to += 1
    return to


@inline
def _fetch(text: np.ndarray, bounds: np.ndarray, first: int, part: int, parts: int) -> None:
    """One of `parts` of the block from row `first`. The processor cannot foresee these reads."""
    last = min(first + _ROWS, len(bounds) - 1)
    first = min(first, len(bounds) - 1)
    start, stop = share(part, parts, bounds[last, 0] - bounds[first, 0])
    for line in range(start, stop, WINDOW):
        prefetch(text, bounds[first, 0] + line)
    start, stop = share(part, parts, _ROWS * bounds.shape[1])
    for line in range(start, stop, WINDOW // 4):
        prefetch(bounds, last * bounds.shape[1] + line)


@serial
def copy_cells(
    text: np.ndarray, bounds: np.ndarray, picks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the picked columns, and where each column's cells start there and end."""
    sizes = np.zeros(bounds.shape[1], np.int64)
    offsets = np.empty((len(picks), len(bounds) + 1), np.int64)
    for row in range(len(bounds)):
        for field in range(len(sizes)):
            sizes[field] += bounds[row, field]
    capacity = 0
    for column, field in enumerate(picks):
        offsets[column, 0] = capacity
        capacity += sizes[field + 1] - sizes[field] - len(bounds) + BYTES
    out = np.empty(capacity, np.uint8)
    for block in range(0, len(bounds), _ROWS):
        for column, field in enumerate(picks):
            to = offsets[column, block]
            _fetch(text, bounds, block + _ROWS, column, len(picks))
            for row in range(0, _ROWS, 8):
                claim(offsets, column * offsets.shape[1] + block + _ROWS + row)
            size = to - offsets[column, max(block - _ROWS, 0)]
            for line in range(size, 2 * size + WINDOW, WINDOW):
                claim(out, to + line)
            for row in range(uint64(block), uint64(min(block + _ROWS, len(bounds)))):
                at = bounds[row, uint64(field)]
                stop = bounds[row, uint64(field + 1)] - 1
                if text[uint64(at)] == _QUOTE:
                    to = _unquote(text, at + 1, stop - 1, out, to)
                else:
                    copy_bytes(text, at, out, to)
                    if stop - at > BYTES:
                        for more in range(BYTES, stop - at, BYTES):
                            copy_bytes(text, at + more, out, to + more)
                    to += stop - at
                offsets[column, row + uint64(1)] = to
    return out, offsets
