"""Reading cells as moments in time."""

import functools
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.data import cells as reading
from leanrec.errors import DataError

if TYPE_CHECKING:
    import duckdb

Compact = Literal["yyyymmdd", "yymmddhh"]
_DATE = r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4})([ t]\d{1,2}:\d\d.*)?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED = rf"^(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d{{4}}( \d\d?:\d\d(:\d\d(\.\d+)?)?)?$"
_FORMATS = ["%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p"] + [
    day.replace("%b", month) + clock
    for day in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
    for month in ("%b", "%B")
    for clock in ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f")
]
_YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4})"
_YEAR_FIRST = r"^(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})"


@functools.cache
def _database() -> "duckdb.DuckDBPyConnection":
    import duckdb  # slow to import, and most runs never need it

    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def look_like_dates(cells: pa.Array) -> bool:
    """Whether every cell is missing or written like a date."""
    return bool(
        pc.all(pc.match_substring_regex(reading.present(cells), f"{_DATE}|{_NAMED}")).as_py()
    )


def day_comes_first(cells: pa.Array) -> bool | None:
    """Whether dates such as 03/04/2024 have the day first, or None if the cells do not show."""
    parts = pc.extract_regex(reading.present(cells), r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.]\d{4}")
    first, second = (pc.max(part.cast(pa.int8())).as_py() or 0 for part in parts.flatten())
    return None if (first > 12) == (second > 12) else first > 12


def are_numbers(cells: pa.Array) -> bool:
    """Whether the cells are numbers. 31.03.2024 is none."""
    return reading.number_share(cells) == 1 and not look_like_dates(cells)


def from_epoch(values: np.ndarray) -> np.ndarray:
    """Epoch milliseconds, microseconds and nanoseconds are told from seconds by their size."""
    for _ in range(3):
        values = np.where(np.abs(values) > 1e11, values / 1000, values)
    return np.where(np.abs(values) <= 1e11, values, np.nan)


def epoch_unit(values: np.ndarray) -> int | None:
    """How many of the numbers' unit make a second, if they are epoch times of 1985 to 2128.

    Durations start near nothing, so they fit no unit. A 0 or a -1 may stand for "never".
    """
    values = values[np.isfinite(values) & (values != 0) & (values != -1)]
    if not len(values):
        return None
    seconds = from_epoch(values)
    if not 5e8 < seconds.min() <= seconds.max() < 5e9:
        return None
    return round(values[0] / seconds[0])


def _from_compact(values: np.ndarray, form: Compact) -> np.ndarray:
    """UTC seconds, with NaN where the digits are no date."""
    digits = np.where((values >= 0) & (values < 1e8), values, 0).astype(np.int64)
    days, hours = (digits // 100 + 20_000_000, digits % 100) if form == "yymmddhh" else (digits, 0)
    month, day = days // 100 % 100 - 1, days % 100 - 1
    months = ((days // 10_000 - 1970) * 12 + month).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + day
    real = (digits == values) & (month >= 0) & (month < 12) & (dates.astype(months.dtype) == months)
    real &= (days >= 19_000_000) & (days < 21_000_000) & (hours < 24)
    return np.where(real, dates.astype(np.int64) * 86_400.0 + hours * 3600, np.nan)


def compact_form(cells: pa.Array, name: str) -> Compact | None:
    """Whether the numbers are all dates such as 20141021, or hours such as 14102100."""
    values = reading.numbers(cells, ".")
    values = values[~np.isnan(values)]
    forms: list[Compact] = ["yymmddhh", "yyyymmdd"]
    for form in forms if "hour" in name.lower() else forms[::-1]:
        if len(values) and values.min() >= 1e7 and not np.isnan(_from_compact(values, form)).any():
            return form
    return None


def seconds(cells: pa.Array, day_first: bool | None, compact: Compact | None = None) -> np.ndarray:
    """UTC seconds as float64, with NaN for a missing cell. A time without a zone is UTC."""
    if pa.types.is_timestamp(cells.type):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[cells.type.unit]
        return np.floor(reading.numbers(cells.cast(pa.int64())) / per_second)
    if are_numbers(cells):
        values = reading.numbers(cells, ".")
        if compact:
            found = _from_compact(values, compact)
            for value in values[np.isnan(found) & ~np.isnan(values)][:1]:
                raise DataError(f"{value:.0f} is not a time written as {compact}")
            return found
        for value in values[(values > 10_000) & (values < 100_000)][:1]:
            raise DataError(f"{value:g} looks like a spreadsheet's day number. Save it as a date")
        return from_epoch(values)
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
            f"floor(epoch(CASE WHEN regexp_matches(w, '[AP]M$|^[^:]*[A-Z]{{3}}')"
            f" THEN try_strptime(w, {_FORMATS})::TIMESTAMPTZ ELSE try_cast(w AS TIMESTAMPTZ) END))"
        )
        values = moments.to_arrow_table().column(0).combine_chunks()
    if bad := reading.first(reading.text(cells), pc.and_(values.is_null(), words.is_valid())):
        raise DataError(f"{bad!r} is not a time. Write times like 2024-03-31 17:45:00")
    return values.to_numpy(zero_copy_only=False)


def order(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """Numbers that sort as the cells do, be they times or positions."""
    return reading.numbers(cells, ".") if are_numbers(cells) else seconds(cells, day_first)
