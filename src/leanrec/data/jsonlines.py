"""JSON Lines files, read as text so that no long integer passes through a float."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from leanrec.data.delimited import is_gzip, open_text
from leanrec.errors import DataError

_FILE = "$path, compression = $compression, hive_partitioning = false"


def _explain(error: Exception, path: Path, encoding: str | None) -> DataError:
    """Name the first bad line. DuckDB names the one where it gave up, which can be later."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(stream, 1):
            with suppress(ValueError, RecursionError):
                if not line.strip() or isinstance(json.loads(line.lstrip("\ufeff")), dict):
                    continue
            return DataError(
                f"{path}, line {number}: it is not one JSON object. Mend or remove it."
            )
    return DataError(f"Cannot read {path}: {str(error).splitlines()[0]}")


@contextmanager
def _query(path: Path, encoding: str | None, sql: str, **parameters: Any) -> Iterator[Any]:
    import duckdb  # slow to import, and most runs never need it

    with ExitStack() as stack:
        source, compression = path.resolve(), "gzip" if is_gzip(path) else "uncompressed"
        if encoding:  # DuckDB reads JSON as UTF-8 only
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "utf8"
            with open_text(path, encoding) as old, source.open("w", encoding="utf-8") as new:
                shutil.copyfileobj(old, new)
            compression = "uncompressed"
        settings: Any = {"autoinstall_known_extensions": False, "arrow_large_buffer_size": True}
        database = stack.enter_context(duckdb.connect(config=settings))
        database.execute("SET enable_progress_bar = false")
        literal = re.sub(r"[\[*?]", r"[\g<0>]", str(source))  # DuckDB reads a path as a glob
        try:
            yield database.sql(
                sql, params={"path": literal, "compression": compression, **parameters}
            )
        except (duckdb.Error, OSError) as error:
            raise _explain(error, path, encoding) from None


def names(path: Path, encoding: str | None) -> list[str]:
    """Every key in the file, in the order of first use."""
    sql = f"""
        SELECT names FROM (
            SELECT json_keys(json) AS names, row_number() OVER () AS line
            FROM read_ndjson_objects({_FILE})
        ) GROUP BY names ORDER BY min(line)
    """
    with _query(path, encoding, sql) as result:
        return list({name: None for (keys,) in result.fetchall() for name in keys or ()})


def read(
    path: Path, keys: Sequence[str], encoding: str | None, rows: int
) -> Iterator[pa.RecordBatch]:
    """The values under `keys`, in batches. An array comes as its JSON text."""
    sql = (
        f"FROM read_json({_FILE}, columns = $columns, format = 'newline_delimited', records = true)"
    )
    with _query(path, encoding, sql, columns=dict.fromkeys(keys, "VARCHAR")) as result:
        yield from result.to_arrow_reader(rows)
