"""CSV and TSV files, read strictly and as text.

Each block of text is checked before Arrow parses it. Arrow alone lets an unclosed quote swallow
the rows after it, and DuckDB 2.0.1 can drop a malformed row and its successors without a word.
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
import pyarrow.csv

from leanrec.data.header import TITLE_LINES, Header
from leanrec.errors import DataError
from leanrec.kernels.records import BAD_QUOTE, WELL_FORMED, check_records

MAX_LINE_BYTES = 2_000_000
_BLOCK = 12_000_000
_STAND_IN = "\x1f"  # for a separator of several bytes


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


def _blocks(path: Path, header: Header, mark: str, encoding: str | None) -> Iterator[memoryview]:
    """The rows below the header, as blocks of well-formed records in UTF-8."""
    line, rest, fields = header.line + 1, b"", len(header.names)
    against = "the header" if header.line else "the first"
    separator = header.separator.encode()
    spacing = re.compile(rb'("[^"]*")|' + re.escape(separator) + b" +")
    with _open_utf8(path, header, encoding) as stream:
        text = b"start"
        while text:
            text = stream.read(_BLOCK) + stream.readline(MAX_LINE_BYTES)
            text = text.removeprefix(codecs.BOM_UTF8) if line == 1 else text
            if header.spaced:
                text = spacing.sub(lambda match: match[1] or separator, text)
            block = rest + (text.replace(separator, mark.encode()) if len(separator) > 1 else text)
            block += b"" if text else b"\n"
            done, lines, fault = check_records(np.frombuffer(block, np.uint8), ord(mark), fields)
            line, rest = line + lines, block[done:]
            if fault == BAD_QUOTE or (rest and not text and fault == WELL_FORMED):
                cause = "a quoted value does not end at its closing quote"
            elif fault != WELL_FORMED:
                cause = f"the row has {fault} fields, and {against} has {fields}"
            elif len(rest) > MAX_LINE_BYTES:
                cause = f"the row is over {MAX_LINE_BYTES:,} bytes long, or has an unclosed quote"
            else:
                if not block.isascii():
                    str(memoryview(block)[:done], "utf-8")  # raises if it is not
                yield memoryview(block)[:done]
                continue
            raise DataError(f"{path}, line {line}: {cause}. Mend or remove the row.")


def read(
    path: Path, header: Header, picks: Sequence[int], encoding: str | None
) -> Iterator[pa.RecordBatch]:
    """The columns at the positions `picks`, in batches."""
    mark = header.separator if len(header.separator.encode()) == 1 else _STAND_IN
    names = [str(at) for at in range(len(header.names))]
    options = {
        "read_options": pyarrow.csv.ReadOptions(column_names=names, block_size=2 * MAX_LINE_BYTES),
        "parse_options": pyarrow.csv.ParseOptions(
            delimiter=mark,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        "convert_options": pyarrow.csv.ConvertOptions(
            include_columns=[names[pick] for pick in picks],
            column_types=dict.fromkeys(names, pa.large_string()),
            check_utf8=False,
        ),
    }
    for block in filter(None, _blocks(path, header, mark, encoding)):
        table = pyarrow.csv.read_csv(pa.BufferReader(block), **options)
        yield from table.combine_chunks().to_batches()
