"""Numbers as moments in time: epoch times, compact dates and spreadsheets' day numbers."""

from typing import Literal, get_args

import numpy as np

from leanrec.errors import DataError
from leanrec.features import names

Compact = Literal[
    "yyyymmdd",
    "yyyymmddhh",
    "yyyymmddhhmm",
    "yyyymmddhhmmss",
    "yyyymmddhhmmssfff",
    "yymmdd",
    "yymmddhh",
    "yymmddhhmm",
    "yymmddhhmmss",
    "days",
]
"""How the digits of a date are laid out. `days` are counted from 1900, as spreadsheets count."""
Unit = Literal[1, 1_000, 1_000_000, 1_000_000_000]

EARLIEST = 5e8
LATEST = 5e9
"""Epoch times between these seconds (1985 and 2128) show their unit by their size."""
_SELF_EVIDENT: tuple[Compact, ...] = (
    "yyyymmdd",
    "yyyymmddhhmm",
    "yyyymmddhhmmss",
    "yyyymmddhhmmssfff",
)
_DOUBTFUL: tuple[Compact, ...] = ("yymmdd", "yymmddhh", "yymmddhhmmss")
_DAY_OF_1970 = 25_569
_UNIT_WORDS = {"ms", "us", "ns", "s", "sec", "secs", "seconds", "millis", "minutes"}


def by_size(values: np.ndarray) -> np.ndarray:
    """Epoch milliseconds, microseconds and nanoseconds are told from seconds by their size."""
    for _ in range(3):
        values = np.where(np.abs(values) > 1e11, values / 1000, values)
    return np.where(np.abs(values) <= 1e11, values, np.nan)


def _stated(values: np.ndarray) -> np.ndarray:
    """The values but for missing ones, and a 0 or a -1 that stands for "never"."""
    return values[np.isfinite(values) & (values != 0) & (values != -1)]


def are_recent(values: np.ndarray) -> bool:
    """Whether all are epoch times of 1985 to 2128. Durations start near nothing, and are not."""
    seconds = by_size(_stated(values))
    return bool(len(seconds) and EARLIEST < seconds.min() <= seconds.max() < LATEST)


def unit_of(values: np.ndarray) -> Unit | None:
    """How many of the epoch times' unit make a second, judging by the largest."""
    largest = np.abs(_stated(values)).max(initial=0)
    return next((unit for unit in get_args(Unit)[::-1] if largest > 1e8 * unit), None)


def _from_compact(values: np.ndarray, form: Compact) -> np.ndarray:
    """UTC seconds, with NaN where the digits are no date."""
    if form == "days":
        seconds = np.rint((values - _DAY_OF_1970) * 86_400)
        return np.where((values > 10_000) & (values < 100_000), seconds, np.nan)
    if form == "yyyymmddhhmmssfff":
        return _from_compact(np.floor(values / 1000), "yyyymmddhhmmss")
    fits = (values >= 10.0 ** (len(form) - 1)) & (values < 10.0 ** len(form))
    if not fits.any():
        return np.full(len(values), np.nan)
    digits = np.where(fits, values, 0).astype(np.int64)
    real = digits == values
    days, clock = np.divmod(digits * 10 ** (6 - len(form.partition("dd")[2])), 10**6)
    if not form.startswith("yyyy"):
        days += 20_000_000
    month = days // 100 % 100 - 1
    months = ((days // 10_000 - 1970) * 12 + month).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (days % 100 - 1)
    hours = clock // 10_000
    minutes = clock // 100 % 100
    seconds = clock % 100
    real &= (month >= 0) & (month < 12) & (dates.astype(months.dtype) == months)
    real &= (days >= 19_000_000) & (days < 21_000_000)
    real &= (hours < 24) & (minutes < 60) & (seconds < 60)
    moments = dates.astype(np.int64) * 86_400.0 + hours * 3600 + minutes * 60 + seconds
    return np.where(real, moments, np.nan)


def compact_form(values: np.ndarray, name: str) -> Compact | None:
    """The form in which all the numbers are dates, such as 20141021 or the hour 14102100."""
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    words = names.words(name)
    forms: list[Compact] = [*_SELF_EVIDENT, "yyyymmddhh", "yymmddhh"]
    if "hour" in name.lower():
        forms.reverse()
    if len(values) > 2:  # one or two numbers can be such dates by chance
        forms += ["yymmdd", "yymmddhhmm", "yymmddhhmmss"]
    earliest = 10_000 if "date" in words else 36_526  # 1927 and 2000
    if earliest < values.min() <= values.max() < 55_000 and not _UNIT_WORDS.intersection(words):
        forms.append("days")
    return next((form for form in forms if not np.isnan(_from_compact(values, form)).any()), None)


def _refuse(values: np.ndarray, faulty: np.ndarray, cause: str) -> None:
    if faulty.any():
        raise DataError(
            f"{values[faulty][0]:.17g} {cause}. Write times as in training, or like "
            "2024-03-31 17:45:00"
        )


def seconds(values: np.ndarray, compact: Compact | None, unit: int | None) -> np.ndarray:
    """UTC seconds, where training had dates of the form `compact` or epoch times in `unit`.

    A number in another form is read only if it can mean one moment alone.
    """
    sized = by_size(values)
    recent = (sized > EARLIEST) & (sized < LATEST)
    found = _from_compact(values, compact) if compact else np.full(len(values), np.nan)

    def fill(moments: np.ndarray) -> None:
        np.copyto(found, moments, where=np.isnan(found))

    if unit != 1:
        hours = np.isnan(found) & ~np.isnan(_from_compact(values, "yyyymmddhh"))
        _refuse(values, hours, "may be epoch seconds, or a date and an hour")
    fill(np.where(recent, sized, np.nan))
    for form in _SELF_EVIDENT:
        fill(_from_compact(values, form))
    fill(_from_compact(values, "days"))
    if compact:
        _refuse(values, np.isnan(found) & ~np.isnan(values), f"is not a time written as {compact}")
    elif unit:
        fill(np.where(np.abs(values / unit) <= 1e11, values / unit, sized))
    else:
        for form in _DOUBTFUL:
            dates = np.isnan(found) & ~np.isnan(_from_compact(values, form))
            _refuse(values, dates, f"may be an epoch time, or a date written as {form}")
        fill(sized)
    return found
