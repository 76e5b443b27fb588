"""Reading cells as moments in time."""

import functools

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.data import cells as reading
from leanrec.errors import DataError

_DATE = r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4})([ t]\d{1,2}:\d\d.*)?$"
_YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4})"
_YEAR_FIRST = r"^(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})"


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def look_like_dates(cells: pa.Array) -> bool:
    """Whether every cell is missing or written like a date."""
    return bool(pc.all(pc.match_substring_regex(reading.present(cells), _DATE)).as_py())


def day_comes_first(cells: pa.Array) -> bool | None:
    """Whether dates such as 03/04/2024 have the day first, or None if the cells do not show."""
    parts = pc.extract_regex(reading.present(cells), r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.]\d{4}")
    first, second = (pc.max(part.cast(pa.int8())).as_py() or 0 for part in parts.flatten())
    return None if (first > 12) == (second > 12) else first > 12


def _from_numbers(values: np.ndarray) -> np.ndarray:
    """Epoch milliseconds, microseconds and nanoseconds are told from seconds by their size."""
    for _ in range(3):
        values = np.where(np.abs(values) > 1e11, values / 1000, values)
    return np.where(np.abs(values) <= 1e11, values, np.nan)


def seconds(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """UTC seconds as float64, with NaN for a missing cell. A time without a zone is UTC."""
    if pa.types.is_timestamp(cells.type):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[cells.type.unit]
        return np.floor(reading.numbers(cells.cast(pa.int64())) / per_second)
    if reading.look_like_numbers(cells):
        return _from_numbers(reading.numbers(cells, "."))
    words = reading.present(cells)
    if example := reading.first(words, pc.match_substring_regex(words, _YEAR_LAST)):
        shown = day_comes_first(words)
        day_first = day_first if shown is None else shown
        if day_first is None:
            raise DataError(f"{example!r} may have the day or the month first: give --date-order")
        order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
        words = pc.replace_substring_regex(words, _YEAR_LAST, order)
    words = pc.ascii_upper(pc.replace_substring_regex(words, _YEAR_FIRST, r"\1-\2-\3"))
    with _database().cursor() as cursor:
        moments = cursor.from_arrow(pa.table({"w": words})).select(
            "floor(epoch(coalesce(try_strptime(w, ['%Y-%m-%d %I:%M:%S %p', '%Y-%m-%d %I:%M %p']),"
            " try_cast(w AS TIMESTAMPTZ))))"
        )
        values = moments.to_arrow_table().column(0).combine_chunks()
    if bad := reading.first(reading.text(cells), pc.and_(values.is_null(), words.is_valid())):
        raise DataError(f"{bad!r} is not a time. Write times like 2024-03-31 17:45:00")
    return values.to_numpy(zero_copy_only=False)


def order(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """Numbers that sort as the cells do, be they times or positions."""
    return (
        reading.numbers(cells, ".")
        if reading.look_like_numbers(cells)
        else seconds(cells, day_first)
    )
