"""CSV and TSV files, read strictly and as text.

A kernel splits them, because Arrow lets an unclosed quote swallow the rows after it, and DuckDB
2.0.1 can drop a malformed row and its successors without a word.
"""

import codecs
import gzip
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from leanrec.data.header import TITLE_LINES, Header
from leanrec.errors import DataError
from leanrec.kernels.records import BAD_QUOTE, WELL_FORMED, copy_cells, find_cells
from leanrec.kernels.simd import WINDOW

MAX_LINE_BYTES = 2_000_000
_BLOCK, _BLOCK_CELLS = 12_000_000, 2_600_000
_STAND_IN = b"\x1f"  # for a separator of several bytes


def is_gzip(path: Path) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.suffix.lower() == ".gz"


def open_text(path: Path, encoding: str | None) -> TextIO:
    """The file's text, with its line endings as they are."""
    opener: Any = gzip.open if is_gzip(path) else open
    return opener(path, "rt", encoding=encoding or "utf-8", newline="")


def top_lines(path: Path, encoding: str | None) -> list[str]:
    """The lines among which a header may be."""
    with open_text(path, encoding) as stream:
        lines = iter(lambda: stream.readline(MAX_LINE_BYTES), "")
        return list(itertools.islice(lines, TITLE_LINES))


def _open_utf8(path: Path, header: Header, encoding: str | None) -> io.BufferedReader:
    """The file's bytes below the header. UTF-8 is passed through, which spares two copies."""
    stream = pa.input_stream(path, "gzip" if is_gzip(path) else None)
    if encoding:
        stream = pa.transcoding_input_stream(stream, encoding, "utf-8")
    buffered = io.BufferedReader(stream)
    buffered.read(len("".join(top_lines(path, encoding)[: header.line]).encode()))
    return buffered


def _blocks(path: Path, header: Header, mark: bytes, encoding: str | None) -> Iterator[bytes]:
    """The UTF-8 below the header, with `mark` between the cells."""
    separator, first = header.separator.encode(), header.line == 0
    spacing = re.compile(rb'("[^"]*")|' + re.escape(separator) + b" +")
    with _open_utf8(path, header, encoding) as stream:
        while text := stream.read(_BLOCK):
            if header.spaced or mark != separator:  # what is replaced must not be cut
                text += stream.readline(MAX_LINE_BYTES)
            text, first = text.removeprefix(codecs.BOM_UTF8) if first else text, False
            if header.spaced:
                text = spacing.sub(lambda match: match[1] or separator, text)
            yield text if mark == separator else text.replace(separator, mark)


def _columns(text: np.ndarray, bounds: np.ndarray, picks: Sequence[int]) -> pa.RecordBatch:
    cells, offsets = copy_cells(text, bounds, np.array(picks, np.int64))
    own = text[: bounds[-1, -1]]
    if own.max() > 127:
        str(own.data, "utf-8")  # raises if it is not
    buffers = ((pa.py_buffer(ends), pa.py_buffer(cells)) for ends in offsets)
    columns = [pa.LargeStringArray.from_buffers(len(bounds), *pair) for pair in buffers]
    return pa.record_batch(columns, names=list(map(str, picks)))


def read(
    path: Path, header: Header, picks: Sequence[int], encoding: str | None
) -> Iterator[pa.RecordBatch]:
    """The columns at the positions `picks`, in batches."""
    mark = header.separator.encode() if len(header.separator.encode()) == 1 else _STAND_IN
    line, rest, fields = header.line + 1, b"", len(header.names)
    bounds = np.empty((_BLOCK_CELLS // (fields + 8), fields + 1), np.int32)
    for block in itertools.chain(_blocks(path, header, mark, encoding), [None]):
        text = np.frombuffer(b"".join([rest, block or b"\n", b"\n" * WINDOW]), np.uint8)
        rows, fault = len(bounds), WELL_FORMED
        while rows == len(bounds) and fault == WELL_FORMED:
            rows, done, lines, fault = find_cells(text, len(text) - WINDOW, ord(mark), bounds)
            if rows and fault == WELL_FORMED:
                yield _columns(text, bounds[:rows], picks)
            line, text = line + lines, text[done:]
        rest = text[:-WINDOW].tobytes()
        if fault == BAD_QUOTE or (rest and block is None and fault == WELL_FORMED):
            cause = "a quoted value does not end at its closing quote"
        elif fault != WELL_FORMED:
            against = "the header" if header.line else "the first"
            cause = f"the row has {fault} fields, and {against} has {fields}"
        elif len(rest) > MAX_LINE_BYTES:
            cause = f"the row is over {MAX_LINE_BYTES:,} bytes long, or has an unclosed quote"
        else:
            continue
        raise DataError(f"{path}, line {line}: {cause}. Mend or remove the row.")
