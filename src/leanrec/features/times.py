"""Reading cells as moments in time. No cell's meaning depends on another's."""

import logging
import re
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import epochs
from leanrec.host.forking import once_per_process

if TYPE_CHECKING:
    import duckdb

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = "^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"^(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)(?P<rest>$|,?[ t].*)"
_NAMED = rf"^(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )"
_BASIC = r"^(\d{4})(\d\d)(\d\d)[t _](\d\d):?(\d\d):?(\d\d)"
_CLOCK = r"(,?[ t]\d\d?:\d\d.*)"
# Without a clock, 1.2.10 is a version sooner than a date.
_DATE = (
    rf"({_YEAR_FIRST}|^\d\d?[-/.]\d\d?[-/.]\d{{4}}|^\d\d?/\d\d?/\d\d|^\d\d[-.]\d\d[-.]\d\d"
    rf"|{_NAMED}(\d\d)?\d\d){_CLOCK}?$|^\d\d?[-.]\d\d?[-.]\d\d{_CLOCK}$|{_BASIC}"
)
_FORMATS = [
    day + clock
    for day in (
        "%Y-%m-%d",
        *(form.replace("%b", month) for form in ("%d %b %Y", "%b %d %Y") for month in ("%b", "%B")),
    )
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M:%S %p", " %I:%M %p")
]
_STAMPS = (  # as programs write times, and as the other patterns take them
    (rf"^\[?(\d\d)/({_MONTH})/(\d{{4}}):([^\]]*)\]?$", r"\1 \2 \3 \4"),  # web servers
    (rf"^({_MONTH}) +(\d\d?) (\d\d:\d\d:\d\d(?: \S+)?) (\d{{4}})$", r"\1 \2 \4 \3"),  # C's ctime
    # JavaScript, Go and Java name the zone after its offset.
    (r"(:\d\d[.\d]*(?:z|(?: gmt| )?[+-]\d\d:?\d\d))(?: \(.*\)| [a-z]+| [+-]\d+|\[.*\])$", r"\1"),
)
_ZONED = (
    r"^(?P<local>[^:]*\d:\d\d(?::\d\d)?(?: ?[ap]m)?) ?(?P<zone>[a-z]{1,5})??"
    r"(?: ?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?$"
)
_ZONES = {  # hours ahead of UTC. CST, IST and others stand for several zones, and are not here.
    zone: hours
    for hours, zones in {
        -10: "hst",
        -9: "akst",
        -8: "pst akdt",
        -7: "mst pdt",
        -6: "mdt",
        -5: "est cdt",
        -4: "edt",
        -3: "brt",
        0: "z ut utc gmt wet",
        1: "bst cet west wat",
        2: "cest eet sast",
        3: "eest msk eat",
        8: "hkt sgt awst",
        9: "jst kst",
        9.5: "acst",
        10: "aest",
        10.5: "acdt",
        11: "aedt",
        12: "nzst",
        13: "nzdt",
    }.items()
    for zone in zones.split()
} | {"": 0}

_log = logging.getLogger(__name__)


@once_per_process
def _database() -> "duckdb.DuckDBPyConnection":
    import duckdb  # slow to import, and most runs never need it

    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def _words(cells: pa.Array) -> pa.Array:
    """`cells.present`, without the name of the day, and with the date before the clock."""
    words = pc.replace_substring_regex(reading.present(cells), _WEEKDAY, "")
    if pc.any(pc.match_substring(words, ":")).as_py():
        for pattern, replacement in _STAMPS:
            words = pc.replace_substring_regex(words, pattern, replacement)
    return words


def look_like_dates(cells: pa.Array) -> bool:
    """Whether every cell is missing or written like a date."""
    words = _words(cells)
    if not pc.all(pc.match_substring_regex(words, _DATE)).as_py():
        return False
    first, second, _ = _parts(words)
    return not np.any((np.minimum(first, second) < 1) | (np.minimum(first, second) > 12))


def _parts(words: pa.Array) -> list[np.ndarray]:
    """The three numbers of dates such as 03/04/2024, and NaN for other cells."""
    *numbers, _ = pc.extract_regex(words, _YEAR_LAST).flatten()
    return list(map(reading.numbers, numbers))


def day_comes_first(cells: pa.Array) -> bool | None:
    """Whether dates such as 03/04/2024 have the day first, or None if the cells do not show."""
    first, second, year = _parts(_words(cells))
    day_first = bool(np.any(first > 12))
    if day_first == np.any(second > 12):
        return None
    if day_first and not np.any(year > 31):
        # 24/03/01 may start with its year. A log has more days than years.
        known = ~np.isnan(first)
        return True if len(np.unique(first[known])) > len(np.unique(year[known])) else None
    return day_first


def are_numbers(cells: pa.Array) -> bool:
    """Whether the cells are numbers. 31.03.2024 is none."""
    return reading.number_share(cells) == 1 and not look_like_dates(cells)


def _numeric(words: pa.Array) -> pa.Array:
    """A mask of the cells that are numbers."""
    dates = pc.match_substring_regex(words, r"^\d+\.\d\d?\.\d+$")
    return pc.and_not(reading.number_mask(words), dates).fill_null(False)


def numbers_among(cells: pa.Array, decimal: reading.Decimal | None = None) -> np.ndarray:
    """The values of those cells that are numbers."""
    return reading.numbers(cells.filter(_numeric(cells)), decimal or ".")


def _year_first(words: pa.Array, day_first: bool | None) -> pa.Array:
    """The cells, with dates such as 03/04/2024 written as 2024-04-03."""
    parts = pc.extract_regex(words, _YEAR_LAST)
    if parts.null_count == len(parts):
        return words
    first, second, year = _parts(words)
    unclear = (first <= 12) & (second <= 12) & (first != second)
    if day_first is None:
        if example := reading.first(words, unclear):
            raise DataError(f"{example!r} may have the day or the month first: give --date-order")
        if example := reading.first(words, (first > 12) & (year < 32)):
            raise DataError(
                f"{example!r} may have the day or the year first: give --date-order day-first, "
                "or write the year in four digits"
            )
    elif unclear.any() and (odd := reading.first(words, (second if day_first else first) > 12)):
        _log.warning(
            "%r is read with the %s first, though %r is written the other way. "
            "If that is wrong, give --date-order.",
            reading.first(words, unclear),
            "day" if day_first else "month",
            odd,
        )
    swapped = np.where(unclear, bool(day_first), first > 12)
    year = np.where(year < 50, year + 2000, np.where(year < 100, year + 1900, year))
    numbers = year, np.where(swapped, second, first), np.where(swapped, first, second)
    texts = [reading.text(pa.array(np.nan_to_num(one).astype(np.int64))) for one in numbers]
    dates = pc.binary_join_element_wise(*texts, pa.scalar("-", words.type))
    rest = pc.struct_field(parts, "rest")
    dates = pc.binary_join_element_wise(dates, rest, pa.scalar("", words.type))
    return pc.coalesce(dates, words)


def _without_zones(words: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The local times, and the seconds by which each is ahead of UTC. `Europe/Paris` stays."""
    local, zone, sign, hours, minutes = pc.extract_regex(words, _ZONED).flatten()
    zones = reading.text(zone).dictionary_encode()
    known = pc.is_in(reading.text(zone), pa.array(list(_ZONES), words.type))
    if example := reading.first(words, pc.invert(known)):
        raise DataError(
            f"the time zone of {example.upper()!r} is unknown or stands for several. "
            "Write an offset, such as +05:30"
        )
    named = np.array([_ZONES[name] for name in zones.dictionary.to_pylist()], float)
    offsets = np.nan_to_num(reading.numbers(hours)) * 60 + np.nan_to_num(reading.numbers(minutes))
    offsets = np.where(pc.equal(reading.text(sign), "-"), -offsets, offsets)
    return pc.coalesce(local, words), named[zones.indices.to_numpy()] * 3600 + offsets * 60


def _respelled(words: pa.Array) -> pa.Array:
    """Dates in the few spellings that the parser is given."""
    for pattern, replacement in (
        (_BASIC, r"\1-\2-\3 \4:\5:\6"),
        (_YEAR_FIRST, r"\1-\2-\3"),
        (r"(:\d\d:\d\d)[.,]\d+", r"\1"),
        (rf"^(\d\d?)-({_MONTH})-", r"\1 \2 "),
        (", ", " "),
        (rf"{_NAMED}([0-4]\d)( |$)", r"\120\2\3"),  # RE2 has groups 1 to 9 only
        (rf"{_NAMED}([5-9]\d)( |$)", r"\119\2\3"),
        (r"(\d)([ap]m)\b", r"\1 \2"),
    ):
        if pc.any(pc.match_substring_regex(words, pattern)).as_py():
            words = pc.replace_substring_regex(words, pattern, replacement)
    return words


def _from_text(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    words = _words(cells)
    local, ahead = _without_zones(_respelled(_year_first(words, day_first)))
    with _database().cursor() as cursor:
        moments = cursor.from_arrow(pa.table({"w": pc.ascii_upper(local)})).select(
            f"floor(epoch(CASE WHEN regexp_matches(w, '[AP]M$|^[^:]*[A-Z]{{3}}')"
            f" THEN try_strptime(w, {_FORMATS})::TIMESTAMPTZ"
            r" WHEN regexp_matches(w, '^\d{4}-') THEN try_cast(w AS TIMESTAMPTZ) END))"
        )
        values = moments.to_arrow_table().column(0).combine_chunks()
    if bad := reading.first(reading.text(cells), pc.and_(values.is_null(), words.is_valid())):
        raise DataError(f"{bad!r} is not a time. Write times like 2024-03-31 17:45:00")
    return values.to_numpy(zero_copy_only=False) - ahead


def seconds(
    cells: pa.Array,
    day_first: bool | None,
    compact: epochs.Compact | None = None,
    unit: int | None = None,
    decimal: reading.Decimal | None = None,
) -> np.ndarray:
    """UTC seconds as float64, with NaN for a missing cell. A time without a zone is UTC.

    The other arguments say how to read a cell that could mean several moments.
    """
    if pa.types.is_timestamp(cells.type):
        ticks = cells.cast(pa.int64())
        whole = ticks.fill_null(0).to_numpy() // reading.PER_SECOND[cells.type.unit]
        return np.where(ticks.is_valid(), whole, np.nan)
    if reading.is_number(cells):
        return epochs.seconds(reading.numbers(cells), compact, unit)
    cells = reading.text(cells)
    if len(cells) and re.match(r"\d{4}-", cells[0].as_py()):  # ISO times need none of the rest
        filled = pc.if_else(pc.equal(cells, ""), None, cells)
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return seconds(filled.cast(pa.timestamp("us", zone)), day_first)
    numeric = _numeric(cells).to_numpy(zero_copy_only=False)
    found = np.full(len(cells), np.nan)
    if numeric.any():
        values = reading.numbers(cells.filter(numeric), decimal or ".")
        found[numeric] = epochs.seconds(values, compact, unit)
    if reading.present(rest := cells.filter(~numeric)).null_count < len(rest):
        found[~numeric] = _from_text(rest, day_first)
    return found


def order(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """Numbers that sort as the cells do, be they times or positions.

    Without `day_first`, these cells settle the order of day and month, so give all of a column's.
    """
    if are_numbers(cells):
        return reading.numbers(cells, reading.decimal_mark(cells) or ".")
    return seconds(cells, day_comes_first(cells) if day_first is None else day_first)
