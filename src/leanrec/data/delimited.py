"""CSV, TSV and JSON Lines files, read strictly and as text.

DuckDB does the parsing with its detection switched off, because that drops rows in silence.
"""

import csv
import gzip
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import duckdb
import pyarrow as pa

from leanrec.data.names import plain
from leanrec.errors import DataError

MAX_LINE_BYTES = 2_000_000
_SEPARATORS = ",\t;|"
_TITLE_LINES = 30


@dataclass(frozen=True)
class Header:
    """A delimited file's column names, separator, and the number of the line that names them."""

    names: list[str]
    separator: str
    line: int
    titled: bool = False


def is_gzip(path: Path) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.suffix.lower() == ".gz"


def _open(path: Path, encoding: str | None) -> TextIO:
    opener: Any = gzip.open if is_gzip(path) else open
    return opener(path, "rt", encoding=encoding or "utf-8", newline="")


def _split(line: str, separator: str) -> list[str]:
    line = line.lstrip("\ufeff").rstrip("\r\n")
    try:
        cells = next(csv.reader([line.replace(separator, "\0")], delimiter="\0"), [])
    except csv.Error:
        return []
    return [cell.replace("\0", separator).strip() for cell in cells]


def find_header(
    path: Path, wanted: Sequence[str], separator: str | None, encoding: str | None
) -> Header:
    """The first line that names the most of the `wanted` columns. Lines above it are a title."""
    with _open(path, encoding) as stream:
        lines = list(itertools.islice(iter(lambda: stream.readline(MAX_LINE_BYTES), ""), _TITLE_LINES))
    names = {plain(name) for name in wanted}
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip("\ufeff \t\r\n")]
    if not filled:
        raise DataError(f"{path} is empty.")
    headers = [
        Header(_split(line, mark), mark, number, titled=number > filled[0][0])
        for number, line in filled
        for mark in ([separator] if separator else _SEPARATORS)
    ]

    def fit(header: Header) -> tuple[int, bool, int, int]:
        named = len(names & {plain(name) for name in header.names})
        return named, named > 0 and len(header.names) > 1, -header.line, len(header.names)

    header = max(headers, key=fit)
    if not separator and len(header.names) == 1 and not fit(header)[0]:
        raise DataError(
            f"No line at the top of {path} names the column {wanted[0]!r}. The first reads "
            f"{filled[0][1].strip()[:80]!r}. If its separator is not a comma, tab, semicolon or "
            "bar, give --sep."
        )
    return header


def _explain(error: Exception, path: Path) -> DataError:
    message = str(error)
    line = re.search(r"(?:Line:|in line) (\d+)", message)
    where = f"{path}, line {line[1]}" if line else str(path)
    if found := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        fault = "more" if int(found[2]) > int(found[1]) else f"{found[2]}"
        cause = f"the row has {fault} fields, and the header has {found[1]}. Mend or remove it"
    elif "unterminated quote" in message:
        cause = "a quoted value does not end at its closing quote. Mend or remove the row"
    elif "Invalid unicode" in message or "UTF-8" in message:
        cause = "the text is not UTF-8. Name its encoding, as in --encoding latin-1"
    elif "Maximum line size" in message or "maximum_object_size" in message:
        cause = f"a row is longer than the limit of {MAX_LINE_BYTES:,} bytes"
    elif "JSON" in message:
        cause = "the line is not a JSON object. Mend or remove it"
    else:
        cause = message.splitlines()[0].rstrip(".")
    return DataError(f"{where}: {cause}.")


@contextmanager
def _query(path: Path, encoding: str | None, sql: str, options: dict[str, Any]) -> Iterator[Any]:
    with ExitStack() as stack:
        source, compression = path.resolve(), "gzip" if is_gzip(path) else "uncompressed"
        if encoding:  # DuckDB knows few encodings
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "utf8"
            with _open(path, encoding) as old, source.open("w", encoding="utf-8", newline="") as new:
                shutil.copyfileobj(old, new)
            compression = "uncompressed"
        settings: Any = {"autoinstall_known_extensions": False, "arrow_large_buffer_size": True}
        database = stack.enter_context(duckdb.connect(config=settings))
        database.execute("SET enable_progress_bar = false")
        literal = re.sub(r"[\[*?]", r"[\g<0>]", str(source))  # DuckDB reads a path as a glob
        try:
            yield database.execute(sql, {"path": literal, "compression": compression, **options})
        except (duckdb.Error, OSError) as error:
            raise _explain(error, path) from None


def read_delimited(
    path: Path, header: Header, picks: Sequence[int], encoding: str | None, rows: int
) -> Iterator[pa.RecordBatch]:
    """The columns at the positions `picks`, in batches."""
    sql = f"""
        SELECT {", ".join(f"c{pick}" for pick in picks)}
        FROM read_csv($path, compression = $compression, delim = $separator, skip = $skip,
            columns = $columns, auto_detect = false, header = true, quote = '"', escape = '"',
            comment = '', strict_mode = true, hive_partitioning = false,
            max_line_size = {MAX_LINE_BYTES})
    """
    columns = {f"c{at}": "VARCHAR" for at in range(len(header.names))}
    options = {"separator": header.separator, "skip": header.line - 1, "columns": columns}
    with _query(path, encoding, sql, options) as result:
        yield from result.to_arrow_reader(rows)


def json_names(path: Path, encoding: str | None) -> list[str]:
    """Every key of a JSON Lines file, in the order of first use."""
    sql = """
        SELECT names FROM (
            SELECT json_keys(json) AS names, row_number() OVER () AS line
            FROM read_ndjson_objects($path, compression = $compression, hive_partitioning = false)
        ) GROUP BY names ORDER BY min(line)
    """
    with _query(path, encoding, sql, {}) as result:
        return list({name: None for (names,) in result.fetchall() for name in names or ()})


def read_json(
    path: Path, names: Sequence[str], encoding: str | None, rows: int
) -> Iterator[pa.RecordBatch]:
    """The values under the keys `names`, in batches. An array comes as its JSON text."""
    sql = """
        FROM read_json($path, compression = $compression, columns = $columns,
            format = 'newline_delimited', records = true, hive_partitioning = false)
    """
    with _query(path, encoding, sql, {"columns": dict.fromkeys(names, "VARCHAR")}) as result:
        yield from result.to_arrow_reader(rows)
