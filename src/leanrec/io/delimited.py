"""CSV and TSV files, read strictly and as text.

A kernel splits them, because Arrow lets an unclosed quote swallow the rows after it, and DuckDB
2.0.1 can drop a malformed row and its successors without a word.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.io.header import TITLE_LINES, Header
from leanrec.io.paths import codec
from leanrec.kernels.compiler.simd import WINDOW
from leanrec.kernels.data.records import BAD_QUOTE, WELL_FORMED, copy_cells, find_cells
from leanrec.stores import (
    Location,
)

MAX_LINE_BYTES = 2_000_000
_BLOCK = 12_000_000
_BLOCK_CELLS = 2_600_000
_STAND_IN = b"\x1f"  # for a separator of several bytes


def _open_bytes(path: Location) -> Any:
    """A local file goes by its name, so that Arrow opens it in the quickest way."""
    return pa.input_stream(path if isinstance(path, Path) else path.open(), codec(path))


def open_text(path: Location, encoding: str | None, newline: str | None = "") -> TextIO:
    """The file's text, with its line endings as they are unless `newline` is None."""
    stream = io.BufferedReader(_open_bytes(path)) if codec(path) else path.open("rb")
    return io.TextIOWrapper(stream, encoding or "utf-8", newline=newline)


def top_lines(path: Location, encoding: str | None) -> list[str]:
    """The lines among which a header may be."""
    with open_text(path, encoding) as stream:
        lines = iter(lambda: stream.readline(MAX_LINE_BYTES), "")
        return list(itertools.islice(lines, TITLE_LINES))


def _open_utf8(path: Location, header: Header, encoding: str | None) -> io.BufferedReader:
    """The file's bytes below the header. UTF-8 is passed through, which spares two copies."""
    stream = _open_bytes(path)
    if encoding:
        stream = pa.transcoding_input_stream(stream, encoding, "utf-8")
    buffered = io.BufferedReader(stream)
    buffered.read(len("".join(top_lines(path, encoding)[: header.line]).encode()))
    return buffered


def _fill(stream: io.BufferedReader, header: Header, mark: bytes, out: np.ndarray) -> int:
    """Read a block into `out`, with `mark` between the cells. Gives its length."""
    separator = header.separator.encode()
    if not header.spaced and mark == separator:
        return stream.readinto(out[:_BLOCK].data)
    text = stream.read(_BLOCK) + stream.readline(MAX_LINE_BYTES)  # what is replaced must not be cut
    if header.spaced:
        spacing = rb'("[^"]*")|' + re.escape(separator) + b" +"
        text = re.sub(spacing, lambda match: match[1] or separator, text)
    text = text.replace(separator, mark)
    out[: len(text)] = np.frombuffer(text, np.uint8)
    return len(text)


def _columns(
    text: np.ndarray, bounds: np.ndarray, picks: Sequence[int], separator: str
) -> pa.RecordBatch:
    cells, offsets = copy_cells(text, bounds, np.array(picks, np.int64))
    own = text[: bounds[-1, -1]]
    if own.max() > 127:
        str(own.data, "utf-8")  # raises if it is not
    buffers = ((pa.py_buffer(ends), pa.py_buffer(cells)) for ends in offsets)
    columns = [pa.LargeStringArray.from_buffers(len(bounds), *pair) for pair in buffers]
    if len(separator.encode()) > 1:  # within quotes, it was no separator
        columns = [pc.replace_substring(own, _STAND_IN, separator) for own in columns]
    return pa.record_batch(columns, names=list(map(str, picks)))


def _filled(bounds: np.ndarray) -> int:
    """How many records there are up to the last that holds more than separators."""
    filled = np.flatnonzero(bounds[:, -1] - bounds[:, 0] >= bounds.shape[1])
    return int(filled[-1]) + 1 if len(filled) else 0


def _empty_rows(count: int, picks: Sequence[int]) -> Iterator[pa.RecordBatch]:
    most = _BLOCK_CELLS // (len(picks) + 8)
    for done in range(0, count, most):
        cells = pa.repeat(pa.scalar("", pa.large_string()), min(most, count - done))
        yield pa.record_batch([cells] * len(picks), names=list(map(str, picks)))


def _cause(fault: int, rest: int, ended: bool, header: Header) -> str | None:
    """What is wrong with the row at which a block's last `rest` bytes start, if anything is."""
    if fault == BAD_QUOTE or (rest and ended and fault == WELL_FORMED):
        return "a quoted value does not end at its closing quote"
    if fault != WELL_FORMED:
        against = "the header" if header.line else "the first"
        return f"the row has {fault} fields, and {against} has {len(header.names)}"
    if rest > MAX_LINE_BYTES:
        return f"the row is over {MAX_LINE_BYTES:,} bytes long, or has an unclosed quote"
    return None


def read(
    path: Location, header: Header, picks: Sequence[int], encoding: str | None, label: int | None
) -> Iterator[pa.RecordBatch]:
    """The columns at the positions `picks`, in batches.

    Empty rows keep their places. At the end of the file they are no rows if they are blank lines,
    or if the row before has a value at the position `label`: spreadsheets leave such rows behind.
    """
    waiting = 0  # empty rows, which may be the last
    labelled = False
    mark = header.separator.encode() if len(header.separator.encode()) == 1 else _STAND_IN
    line = header.line + 1
    fields = len(header.names)
    rest = 0
    ended = False
    bounds = np.empty((_BLOCK_CELLS // (fields + 8), fields + 1), np.int32)
    buffer = np.empty(_BLOCK + 2 * MAX_LINE_BYTES + WINDOW + 1, np.uint8)
    first = header.line == 0
    with _open_utf8(path, header, encoding) as stream:
        while not ended:
            size = _fill(stream, header, mark, buffer[rest:])
            ended = not size
            text = buffer[: rest + (size or 1) + WINDOW]  # at the end, a line feed is added
            text[rest + size :] = ord("\n")
            if first and text[:3].tobytes() == codecs.BOM_UTF8:
                text = text[3:]
            rows = len(bounds)
            fault = WELL_FORMED
            first = False
            while rows == len(bounds) and fault == WELL_FORMED:
                rows, done, lines, fault = find_cells(text, len(text) - WINDOW, ord(mark), bounds)
                if rows and fault == WELL_FORMED:
                    if filled := _filled(bounds[:rows]):
                        yield from _empty_rows(waiting, picks)
                        yield _columns(text, bounds[:filled], picks, header.separator)
                        sizes = np.diff(bounds[filled - 1]) - 1
                        labelled = label is not None and sizes[label] > 0
                        waiting = 0
                    waiting += rows - filled
                line += lines
                text = text[done:]
            rest = len(text) - WINDOW
            buffer[:rest] = text[:rest]
            if cause := _cause(fault, rest, ended, header):
                raise DataError(f"{path}, line {line}: {cause}. Mend or remove the row.")
    if fields > 1 and not labelled:
        yield from _empty_rows(waiting, picks)
