"""Rows that are already in memory, as Arrow columns."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import suppress
from typing import Any

import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features.cells import SEQUENCES, cell_text, unmistakable_text
from leanrec.features.names import plain

_TEXT = pa.large_string()


def _is(value: Any, library: str, kind: str) -> bool:
    """`isinstance`, without importing a library that the caller does not use."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _objects(values: Sequence[Any], commas: bool = False) -> pa.Array:
    """Python objects as text. Arrow's own inference would round a long integer beside a float."""
    with suppress(pa.ArrowException):  # all text, which is usual, needs no Python loop
        if values and isinstance(values[0], str):
            return pa.array(values, _TEXT)
    as_text = unmistakable_text if commas else cell_text
    if not any(isinstance(value, SEQUENCES) for value in values):
        return pa.array([as_text(value) for value in values], _TEXT)
    rows: list[Any] = []
    for value in values:
        if isinstance(value, set | frozenset):
            rows.append(sorted(map(as_text, value), key=str))
        elif isinstance(value, SEQUENCES):
            rows.append([as_text(item) for item in value])
        else:
            rows.append(as_text(value) or None)
    if not any(isinstance(row, str) for row in rows):
        return pa.array(rows, pa.large_list(_TEXT))
    # Text beside lists has yet to be split, so the lists become text too.
    texts = [json.dumps(row, ensure_ascii=False) if isinstance(row, list) else row for row in rows]
    return pa.array(texts, _TEXT)


def _from_polars(series: Any) -> pa.Array | pa.ChunkedArray:
    """Arrow has no 128-bit integers, so those come as their digits."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:
        return _objects(series.to_list())
    if "Int128" in str(series.dtype):
        nested = series.dtype.is_nested()
        series = series.cast(polars.List(polars.String) if nested else polars.String)
    return pa.chunked_array(series)


def column(values: Any, commas: bool = False) -> pa.Array | pa.ChunkedArray:
    """One column of a frame, whatever holds it. `commas` says that its text has decimal commas."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if _is(values, "polars", "Series"):
        return _from_polars(values)
    if getattr(values, "dtype", object) != object:  # noqa: E721 (a dtype, not a type)
        with suppress(pa.ArrowException):  # categories of mixed types
            return pa.array(values, from_pandas=True)
    try:
        return _objects(list(values), commas)
    except UnicodeError:
        raise DataError("a cell is not valid Unicode text") from None


def without_views(kind: pa.DataType) -> pa.DataType:
    """The type with plain strings for string views, which few of Arrow's functions take."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if hasattr(kind, "value_field") and without_views(kind.value_type) != kind.value_type:
        return pa.large_list(without_views(kind.value_type))
    if pa.types.is_string_view(kind):
        return _TEXT
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


class _Picked:
    """One column of a list of dicts, which costs nothing until it is read."""

    def __init__(self, rows: list[Mapping[Any, Any]], spellings: list[Any]) -> None:
        self._rows = rows
        self._spellings = spellings

    def __iter__(self) -> Iterator[Any]:
        if len(self._spellings) == 1:
            return (row.get(self._spellings[0]) for row in self._rows)
        spellings = set(self._spellings)
        return (next((row[key] for key in row if key in spellings), None) for row in self._rows)


def _columns_of_rows(rows: list[Mapping[Any, Any]]) -> tuple[list[str], list[Any]]:
    """Keys that differ in case or spacing are one column, unless a row has two of them."""
    bare = {key: plain(str(key)) for key in {key: None for row in rows for key in row}}
    apart: set[str] = set()
    if len(set(bare.values())) < len(bare):
        for row in rows:
            counts = Counter(bare[key] for key in row)
            apart.update(name for name, count in counts.items() if count > 1)
    spellings = defaultdict(list)
    for key, name in bare.items():
        spellings[(name, key) if name in apart else (name,)].append(key)
    groups = [[""]] if rows and not spellings else list(spellings.values())
    return [str(keys[0]) for keys in groups], [_Picked(rows, keys) for keys in groups]


def index_of(data: Any) -> dict[str, Any]:
    """The named levels of a pandas frame's index, which are columns like any other."""
    if not _is(data, "pandas", "DataFrame"):
        return {}
    return {
        str(name): data.index.get_level_values(level).to_series()
        for level, name in enumerate(data.index.names)
        if name is not None and name not in data.columns
    }


def columns_of(data: Any) -> tuple[list[str], list[Any]]:
    """The names and the unconverted columns of a frame, a dict of columns or a list of dicts."""
    if _is(data, "pandas", "DataFrame"):
        return [str(name) for name in data.columns], [values for _, values in data.items()]
    if _is(data, "pandas", "Series"):  # one row, or a row in each cell
        data = list(data) if all(isinstance(cell, Mapping) for cell in data) else [data]
    if _is(data, "polars", "LazyFrame"):
        data = data.collect()
    if _is(data, "polars", "DataFrame"):
        return data.columns, data.get_columns()
    if hasattr(data, "__arrow_c_stream__") or isinstance(data, pa.RecordBatch):
        with suppress(pa.ArrowInvalid):  # one column, and no table
            table = pa.table(data)
            return table.column_names, table.columns
    if isinstance(data, Mapping):
        sized = [hasattr(v, "__len__") and not isinstance(v, str) for v in data.values()]
        if not all(sized) or len({len(values) for values in data.values()}) > 1:
            raise DataError("A dict must hold columns of one length. Pass one row as [row].")
        return [str(name) for name in data], list(data.values())
    rows = list(data) if isinstance(data, Iterable) else [data]
    rows = [row.to_dict() if _is(row, "pandas", "Series") else row for row in rows]
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError(
            f"Cannot read rows from this {type(data).__name__}. Pass a path, a pandas, Polars or "
            "Arrow table, or a list of dicts."
        )
    return _columns_of_rows(rows)


def is_collection(data: Any) -> bool:
    """Whether `data` is a run of values, and no table."""
    arrays = (*SEQUENCES, range, pa.Array, pa.ChunkedArray, KeysView, ValuesView)
    kinds = ("pandas", "Series"), ("pandas", "Index"), ("polars", "Series"), ("torch", "Tensor")
    return isinstance(data, arrays) or any(_is(data, *kind) for kind in kinds)


def as_list(ids: Any) -> list[Any]:
    """One ID, or any collection of them, as a list of Python objects."""
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        return ids.to_pylist()
    many = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    return [one.item() if hasattr(one, "item") else one for one in many]


def values(ids: Any) -> pa.Array:
    """One ID, or any collection of them, as cells."""
    return _objects(as_list(ids))
