"""Rows that are already in memory, as an Arrow table."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError

_SEQUENCES = (list, tuple, np.ndarray)


def cell_text(value: Any) -> str | None:
    """A Python object as the text of a cell, or None if it is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, (*_SEQUENCES, Mapping, set)):
        raise DataError(f"a cell holds a {type(value).__name__} where a single value is expected")
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return None
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def _objects(values: Sequence[Any]) -> pa.Array:
    """Python objects as text. Arrow's own inference would round a long integer beside a float."""
    with suppress(pa.ArrowException):  # all text, which is usual, needs no Python loop
        if values and isinstance(values[0], str):
            return pa.array(values, pa.large_string())
    if not any(isinstance(value, _SEQUENCES) for value in values):
        return pa.array([cell_text(value) for value in values], pa.large_string())
    rows = [
        [cell_text(item) for item in value]
        if isinstance(value, _SEQUENCES)
        else [single] if (single := cell_text(value)) else []
        for value in values
    ]  # fmt: skip
    return pa.array(rows, pa.large_list(pa.large_string()))


def column(values: Any) -> pa.Array | pa.ChunkedArray:
    """One column of a frame, whatever holds it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(values, "dtype", object) != object:  # noqa: E721 (a dtype, not a type)
        with suppress(pa.ArrowException):  # categories of mixed types
            return pa.array(values, from_pandas=True)
    try:
        return _objects(list(values))
    except UnicodeError:
        raise DataError("a cell is not valid Unicode text") from None


def columns_of(data: Any) -> tuple[list[str], list[Any]]:
    """The names and the unconverted columns of a frame, a dict of columns or a list of dicts."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return [str(name) for name in data.columns], [values for _, values in data.items()]
    if hasattr(data, "collect") and hasattr(data, "collect_schema"):  # a Polars LazyFrame
        data = data.collect()
    if hasattr(data, "__arrow_c_stream__") or isinstance(data, pa.RecordBatch):
        table = pa.table(data)
        return table.column_names, table.columns
    if isinstance(data, Mapping):
        sized = [hasattr(v, "__len__") and not isinstance(v, str) for v in data.values()]
        if not all(sized) or len({len(values) for values in data.values()}) > 1:
            raise DataError("A dict must hold columns of one length. Pass one row as [row].")
        return [str(name) for name in data], list(data.values())
    rows = list(data) if isinstance(data, Iterable) else [data]
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError(
            f"Cannot read rows from this {type(data).__name__}. Pass a path, a pandas, Polars or "
            "Arrow table, or a list of dicts."
        )
    names = list({name: None for row in rows for name in row}) or [""] * bool(rows)
    return [str(name) for name in names], [[row.get(name) for row in rows] for name in names]


def as_list(ids: Any) -> list[Any]:
    """One ID, or any collection of them, as a list of Python objects."""
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        return ids.to_pylist()
    many = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    return [one.item() if hasattr(one, "item") else one for one in many]


def values(ids: Any) -> pa.Array:
    """One ID, or any collection of them, as cells."""
    return _objects(as_list(ids))
