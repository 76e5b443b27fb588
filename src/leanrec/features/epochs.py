"""Numbers as moments in time: epoch times, compact dates and spreadsheets' day numbers."""

from typing import Literal, get_args

import numpy as np

from leanrec.errors import DataError
from leanrec.features import names
from leanrec.kernels.ids import moments
from leanrec.kernels.ids.moments import EARLIEST, LATEST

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

FORMS: dict[Compact | None, int] = {
    **{form: len(form) if form.startswith("yyyy") else -len(form) for form in get_args(Compact)},
    "days": moments.DAYS,
    None: moments.NO_FORM,
}
"""Each form as the kernels know it."""
_SELF_EVIDENT: tuple[Compact, ...] = (
    "yyyymmdd",
    "yyyymmddhhmm",
    "yyyymmddhhmmss",
    "yyyymmddhhmmssfff",
)
_UNIT_WORDS = {"ms", "us", "ns", "s", "sec", "secs", "seconds", "millis", "minutes"}


def _floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, float, ["C", "W"])


def by_size(values: np.ndarray) -> np.ndarray:
    """Epoch milliseconds, microseconds and nanoseconds are told from seconds by their size."""
    return moments.all_by_size(_floats(values))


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


def compact_form(values: np.ndarray, name: str) -> Compact | None:
    """The form in which all the numbers are dates, such as 20141021 or the hour 14102100."""
    values = _floats(values[~np.isnan(values)])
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
    return next((form for form in forms if moments.are_compact(values, FORMS[form])), None)


def seconds(values: np.ndarray, compact: Compact | None, unit: int | None) -> np.ndarray:
    """UTC seconds, where training had dates of the form `compact` or epoch times in `unit`.

    A number in another form is read only if it can mean one moment alone.
    """
    found = np.empty(len(values))
    refused, doubt = moments.moments(_floats(values), FORMS[compact], unit or 0, found)
    if refused < 0:
        return found
    form = next(name for name, number in FORMS.items() if number == doubt)
    if form == compact:
        cause = f"is not a time written as {form}"
    elif doubt == moments.HOURS:
        cause = "may be epoch seconds, or a date and an hour"
    else:
        cause = f"may be an epoch time, or a date written as {form}"
    raise DataError(
        f"{values[refused]:.17g} {cause}. Write times as in training, or like 2024-03-31 17:45:00"
    )
