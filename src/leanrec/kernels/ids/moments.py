"""Numbers as UTC seconds: epoch times, compact dates and spreadsheets' day numbers.

A form of compact date is its number of digits, which is negative if the year has only two.
"""

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial

NO_FORM = 0
DAYS = 1
"""The form that counts days from 1900, as spreadsheets do."""
EARLIEST = 5e8
LATEST = 5e9
"""Epoch times between these seconds (1985 and 2128) show their unit by their size."""
_SELF_EVIDENT = (8, 12, 14, 17, DAYS)
_DOUBTFUL = (-6, -8, -12)
HOURS = 10
_DAY_OF_1970 = 25_569


@serial
def civil_seconds(date: int, clock: int) -> float:
    """Of the digits `yyyymmdd` and `hhmmss`, or NaN if there is no such moment."""
    year = date // 10_000
    month = date // 100 % 100
    day = date % 100
    hours = clock // 10_000
    minutes = clock // 100 % 100
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    length = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    if not (year > 0 and 1 <= month <= 12 and 1 <= day <= length):
        return np.nan
    if hours > 23 or minutes > 59 or clock % 100 > 59:
        return np.nan
    year -= month < 3  # counted from March, a year ends with its leap day
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5
    return (days + day - 719_469) * 86_400.0 + hours * 3600 + minutes * 60 + clock % 100


@inline
def _power_of_ten(exponent: int) -> int:
    power = 1
    for _ in range(exponent):
        power *= 10
    return power


@serial
def compact_seconds(value: float, form: int) -> float:
    """NaN if the digits are no date of this form."""
    if form == DAYS:
        return np.rint((value - _DAY_OF_1970) * 86_400) if 10_000 < value < 100_000 else np.nan
    if form == 17:
        value = np.floor(value / 1000)
        form = 14
    limit = _power_of_ten(abs(form))
    if form == NO_FORM or not limit // 10 <= value < limit or value != np.floor(value):
        return np.nan
    digits = np.int64(value) * _power_of_ten(14 - form if form > 0 else 12 + form)
    date = digits // 10**6 + 20_000_000 * (form < 0)
    return civil_seconds(date, digits % 10**6) if 19_000_000 <= date < 21_000_000 else np.nan


@inline
def by_size(value: float) -> float:
    """Epoch milliseconds, microseconds and nanoseconds are told from seconds by their size."""
    for _ in range(3):
        if abs(value) > 1e11:
            value /= 1000
    return value if abs(value) <= 1e11 else np.nan


@serial
def moment(value: float, form: int, unit: int) -> tuple[float, int]:
    """Seconds, where training had dates of this `form`, or epoch times with `unit` to a second.

    A number of another kind is read only if it can mean one moment alone. If it is refused, the
    second result is the form that it might have had, or should have.
    """
    found = compact_seconds(value, form)
    if np.isnan(value) or not np.isnan(found):
        return found, NO_FORM
    sized = by_size(value)
    if unit != 1 and not np.isnan(compact_seconds(value, HOURS)):
        return np.nan, HOURS
    if EARLIEST < sized < LATEST:
        return sized, NO_FORM
    for other in _SELF_EVIDENT:
        found = compact_seconds(value, other)
        if not np.isnan(found):
            return found, NO_FORM
    if form != NO_FORM:
        return np.nan, form
    if unit:
        return value / unit if abs(value / unit) <= 1e11 else sized, NO_FORM
    for other in _DOUBTFUL:
        if not np.isnan(compact_seconds(value, other)):
            return np.nan, other
    return sized, NO_FORM


@serial
def moments(values: np.ndarray, form: int, unit: int, out: np.ndarray) -> tuple[int, int]:
    """Fill `out` with each `moment`. Gives the place of the first refusal, or -1, and its form."""
    for at in range(len(values)):
        out[at], doubt = moment(values[at], form, unit)
        if doubt != NO_FORM:
            return at, doubt
    return -1, NO_FORM


@serial
def are_compact(values: np.ndarray, form: int) -> bool:
    """Whether all are dates of this form."""
    for value in values:  # noqa: SIM110 (Numba has no generators)
        if np.isnan(compact_seconds(value, form)):
            return False
    return True


@serial
def all_by_size(values: np.ndarray) -> np.ndarray:
    """`by_size` of each."""
    out = np.empty(len(values))
    for at in range(len(values)):
        out[at] = by_size(values[at])
    return out
