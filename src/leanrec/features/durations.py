"""Reading cells as lengths of time, in seconds whatever their unit."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading

UNITS = {  # the spellings of each, and its nanoseconds
    "w|weeks?": 604_800e9,
    "d|days?": 86_400e9,
    "h|hours?": 3600e9,
    "m|min|minutes?": 60e9,
    "s|sec|seconds?": 1e9,
    "ms|milliseconds?": 1e6,
    "us|µs|microseconds?": 1e3,
    "ns|nanoseconds?": 1.0,
}
_AMOUNT = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?"
# As pandas and Python write them, `-1 days +23:59:57` is three seconds below nothing.
_CLOCK = (
    r"^(?:(?P<days>-?\d+) days?,? \+?)?(?P<minus>-)?"
    r"(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?)$"
)
_COUNTED = "^(?P<minus>-)?p?{}$".format(
    "".join(f"(?:t?(?P<n{at}>{_AMOUNT}) ?(?:{unit}) ?)?" for at, unit in enumerate(UNITS))
)
_SURELY = rf"{_CLOCK}|^-?p(-?\d+d)?t\d[\d.e+hms-]*$|^-?p\d+d$|^-?\d+ (days|[a-z]*seconds)$"


def look_like_durations(cells: pa.Array) -> bool:
    """Whether every cell is missing or written like `0 days 00:01:30`, `0:01:30` or `PT90S`."""
    return bool(pc.all(pc.match_substring_regex(reading.present(cells), _SURELY)).as_py())


def _amounts(part: pa.Array) -> np.ndarray:
    return np.nan_to_num(reading.numbers(part))


def seconds(cells: pa.Array) -> np.ndarray:
    """float64, with NaN for a missing cell. A bare number has no unit, and is refused."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_duration(cells.type):
        return reading.numbers(cells.cast(pa.int64())) / reading.PER_SECOND[cells.type.unit]
    words = reading.present(cells)
    clock = pc.extract_regex(words, _CLOCK)
    counted = pc.extract_regex(words, _COUNTED)
    known = pc.or_(clock.is_valid(), counted.is_valid())
    known = pc.and_(known, pc.match_substring_regex(words, r"\d"))
    if bad := reading.first(reading.text(cells), pc.invert(known)):
        raise DataError(f"{bad!r} is not a duration. Give its unit, as in 90s, PT90S or 0:01:30")
    days, minus, hours, minutes, rest = clock.flatten()
    timed = (_amounts(hours) * 60 + _amounts(minutes)) * 60e9 + _amounts(rest) * 1e9
    total = _amounts(days) * 86_400e9 + np.where(reading.blank(minus), timed, -timed)
    minus, *parts = counted.flatten()
    summed = sum(_amounts(part) * size for part, size in zip(parts, UNITS.values(), strict=True))
    total += np.where(reading.blank(minus), summed, -summed)
    return np.where(words.is_valid(), np.rint(total) / 1e9, np.nan)


def as_text(cells: pa.Array) -> pa.Array:
    """Typed durations as `PT90.0S`."""
    counts = reading.text(pa.array(seconds(cells)))
    return pc.replace_substring_regex(counts, "^(-?)(.+)$", r"\1PT\2S")
