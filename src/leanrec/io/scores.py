"""Writing scored rows, in the format that the file's name asks for."""

import csv
import gzip
import io
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from leanrec.errors import OptionError
from leanrec.features import cells as reading
from leanrec.features import durations
from leanrec.io.paths import JSON, PARQUET, codec, suffix
from leanrec.storage.atomic import replacing
from leanrec.stores import (
    Location,
)

# A spreadsheet runs these as formulas. A signed number or a plain ID such as -Kx9_a it cannot run.
_FORMULA = r"(?s)^([=@\t\r]|[+-].*[^\w.-])"
_JSON = json.JSONEncoder(default=str, allow_nan=False)


def _finite(value: Any) -> Any:
    """The value with None for NaN and the infinities, which JSON cannot write."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_json(value: Any) -> str:
    try:
        return _JSON.encode(value)
    except ValueError:
        return _JSON.encode(_finite(value))


def as_type(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """A kept column's cells in the type that `Source.common_type` gave."""
    if cells.type == kind:
        return cells
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    if pa.types.is_nested(cells.type):
        return pa.array([_as_json(value) for value in cells.to_pylist()], kind)
    return cells.cast(kind)


def _as_text(cells: pa.Array) -> list[Any]:
    if pa.types.is_nested(cells.type):
        return [_as_json(value) for value in cells.to_pylist()]
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells.to_pylist()
    if pa.types.is_duration(cells.type):
        return durations.as_text(cells).to_pylist()
    words = reading.text(cells)
    number = pc.match_substring_regex(words, r"^[+-]\d*[.,]?\d+([eE][+-]?\d+)?$")
    quoted = pc.replace_substring_regex(words, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(number, words, quoted).to_pylist()


def _write_text(
    batches: Iterable[pa.RecordBatch], names: Sequence[str], stream: TextIO, kind: str
) -> None:
    if kind in JSON:
        for batch in batches:
            stream.writelines(_as_json(row) + "\n" for row in batch.to_pylist())
        return
    writer = csv.writer(stream, delimiter="\t" if kind == ".tsv" else ",", lineterminator="\n")
    writer.writerow(_as_text(pa.array(names)))
    for batch in batches:
        writer.writerows(zip(*map(_as_text, batch.columns), strict=True))


def write_scores(
    batches: Iterator[pa.RecordBatch], names: Sequence[str], path: Location | None
) -> None:
    """Write to `path`, all or nothing, or as CSV to stdout. `names` serve if there is no batch."""
    if path and codec(path) not in (None, "gzip"):
        raise OptionError(
            f"Rows are not written as {path.suffix}. End the name in .gz or .parquet."
        )
    # Most faults show in the first batch, and then nothing should have been written.
    first = next(batches, None) or pa.record_batch([pa.array([], pa.float64())] * len(names), names)
    rows = itertools.chain([first], batches)
    names = first.schema.names
    if path is None:
        _write_text(rows, names, sys.stdout, ".csv")
        return
    with ExitStack() as stack:
        stream: Any = stack.enter_context(replacing(path))
        if suffix(path) in PARQUET:
            writer = stack.enter_context(pq.ParquetWriter(stream, first.schema))
            for batch in rows:
                writer.write_batch(batch.cast(first.schema))
            return
        if codec(path):
            stream = stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0))
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        stack.callback(text.detach)
        _write_text(rows, names, text, suffix(path))
