"""JSON Lines files and JSON arrays, read as text so that no long integer passes through a float."""

import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features.cells import LIKE_THOUSANDS
from leanrec.io.delimited import open_text
from leanrec.io.paths import codec
from leanrec.stores import (
    Location,
    local_file,
)

_FILE = "$path, compression = $compression, format = $format, hive_partitioning = false"


def looks_like(line: str) -> bool:
    """Whether a line starts as a JSON object does."""
    return bool(re.match(r'\ufeff?\s*\{\s*"[^"]*"\s*:', line))


def _layout(path: Location, encoding: str | None) -> str:
    """As DuckDB names it. Indented objects, as jq writes them, are `unstructured`."""
    with open_text(path, encoding, newline=None) as stream:
        start = stream.read(4096).lstrip("\ufeff \t\n")
    if start.startswith("["):
        return "array"
    return "unstructured" if start.startswith("{\n") else "newline_delimited"


def _explain(error: str, path: Location, encoding: str | None) -> DataError:
    """Name the first bad line. DuckDB names the one where it gave up, which can be later."""
    if (layout := _layout(path, encoding)) != "newline_delimited":
        kind = "one JSON array of objects" if layout == "array" else "JSON objects"
        return DataError(f"{path} is not {kind}, one for each row: {error}")
    with open_text(path, encoding) as stream:
        for number, line in enumerate(stream, 1):
            with suppress(ValueError, RecursionError):
                if not line.strip() or isinstance(json.loads(line.lstrip("\ufeff")), dict):
                    continue
            return DataError(
                f"{path}, line {number}: it is not one JSON object. Mend or remove it."
            )
    return DataError(f"Cannot read {path}: {error}")


@contextmanager
def _query(path: Location, encoding: str | None, sql: str, **parameters: Any) -> Iterator[Any]:
    import duckdb  # slow to import, and most runs never need it

    with ExitStack() as stack:
        compression = codec(path) or "uncompressed"
        if encoding or compression == "bz2":  # DuckDB reads neither
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "utf8"
            with open_text(path, encoding) as old, source.open("w", encoding="utf-8") as new:
                shutil.copyfileobj(old, new)
            compression = "uncompressed"
        else:
            source = stack.enter_context(local_file(path)).resolve()
        settings: Any = {"autoinstall_known_extensions": False, "arrow_large_buffer_size": True}
        database = stack.enter_context(duckdb.connect(config=settings))
        database.execute("SET enable_progress_bar = false")
        literal = re.sub(r"[\[*?]", r"[\g<0>]", str(source))  # DuckDB reads a path as a glob
        parameters["format"] = _layout(path, encoding)
        try:
            yield database.sql(
                sql, params={"path": literal, "compression": compression, **parameters}
            )
        except (duckdb.Error, OSError) as error:
            raise _explain(str(error).splitlines()[0], path, encoding) from None


def names(path: Location, encoding: str | None) -> list[str]:
    """Every key in the file, in the order of first use. Rows without any have one blank name."""
    sql = f"""
        SELECT names, bool_and(is_object), count(*), bool_and(is_nested) FROM (
            SELECT
                json_keys(json) AS names,
                starts_with(json, '{{') AS is_object,
                line = 1 AND list_unique(json_type(json, '$.*')) = 1
                    AND json_type(json, '$.*')[1] = 'OBJECT' AS is_nested,
                line
            FROM (SELECT json, row_number() OVER () AS line FROM read_json_objects({_FILE}))
        ) GROUP BY names ORDER BY min(line)
    """
    with _query(path, encoding, sql) as result:
        groups = result.fetchall()
    if not all(are_objects for _, are_objects, _, _ in groups):
        raise _explain("it holds something else.", path, encoding)
    if [(count, nested) for _, _, count, nested in groups] == [(1, True)]:
        raise DataError(
            f"{path} holds an object for each column. Save an object for each row, as pandas "
            'does with orient="records".'
        )
    found = list({name: None for keys, *_ in groups for name in keys})
    return [""] if groups and not found else found


def read(
    path: Location, keys: Sequence[str], encoding: str | None, rows: int, exact: Collection[str]
) -> Iterator[pa.RecordBatch]:
    """The values under `keys`, in batches. An array comes as its JSON text.

    Under the keys `exact`, a number is written so that no decimal comma can change its meaning.
    """
    columns = {key: "JSON" if key in exact else "VARCHAR" for key in keys}
    selected = [
        f"CASE WHEN regexp_matches(#{at}, '{LIKE_THOUSANDS}') THEN #{at} || '0'"
        f" ELSE #{at} ->> '$' END"
        if key in exact
        else f"#{at}"
        for at, key in enumerate(keys, 1)
    ]
    sql = (
        f"SELECT {', '.join(selected)} FROM read_json({_FILE}, columns = $columns, records = true)"
    )
    with _query(path, encoding, sql, columns=columns) as result:
        yield from result.to_arrow_reader(rows)
