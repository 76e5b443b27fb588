"""Items that go stale. What is popular changes with the hour, and a user's taste does not.

So an item's popularity at the time of each event is given to the softmax as an offset. The vectors
are left to explain only who took what, and the saved model has the popularity of the last hours.
"""

from typing import NamedTuple

import numpy as np

_HOUR = 3600
_RESOLUTION = 16  # what one event counts, so that less than one still shows in a catalogue
_MOST_PERIODS = 512
_MOST_COUNTS = 30_000_000
_MEMORY = 6  # half-lives of popularity in one of what old events teach
_LEAST_EMPHASIS = 0.1
_LEAST_EVENTS = 100  # within a half-life
_STEP = 3


def half_lives(moments: np.ndarray) -> list[float]:
    """Those worth trying, in hours, from long to short."""
    ages = (moments.max() - moments) / _HOUR
    found = []
    hours = ages.max() / _STEP
    while hours > 1e-3 and np.sum(ages < hours) >= _LEAST_EVENTS and np.any(ages[ages < hours]):
        found.append(float(f"{hours:.2g}"))
        hours /= _STEP
    return found


def _usual(moments: np.ndarray, totals: np.ndarray, hours: float) -> np.ndarray:
    """A trace of each item's whole count, which ranks the items that are not taken just now."""
    return totals * min(hours * _HOUR / max(np.ptp(moments), 1), 1)


def recent_events(
    moments: np.ndarray, items: np.ndarray, weights: np.ndarray, count: int, hours: float
) -> np.ndarray:
    """Each item's popularity at the end of the log."""
    faded = weights * np.exp2((moments - moments.max()) / (hours * _HOUR))
    totals = np.bincount(items, weights, count)
    return _RESOLUTION * np.bincount(items, faded, count) + _usual(moments, totals, hours)


def emphasis(moments: np.ndarray, hours: float) -> np.ndarray:
    """The chance that an epoch trains on each event."""
    faded = np.exp2((moments - moments.max()) / (_MEMORY * hours * _HOUR))
    return np.maximum(faded, _LEAST_EMPHASIS).astype(np.float32)


class Offsets(NamedTuple):
    """The log of popularity, as it is added to scores in training."""

    of_items: np.ndarray
    """`[items, periods]`"""
    periods: np.ndarray
    """Each event's."""
    of_events: np.ndarray
    """Each event's own item's. The event is not counted, or it would give itself away."""


def offsets(
    moments: np.ndarray, items: np.ndarray, weights: np.ndarray, count: int, hours: float
) -> Offsets:
    """For periods of about a half-life."""
    ages = moments.max() - moments
    most = int(np.clip(_MOST_COUNTS // count, 2, _MOST_PERIODS))
    length = max(hours * _HOUR / np.log(2), ages.max() / (most - 1))
    periods = (ages // length).astype(np.int32)
    width = int(periods.max()) + 1
    sums = np.bincount(items.astype(np.int64) * width + periods, weights, count * width)
    counts = sums.astype(np.float32).reshape(count, width)
    usual = _usual(moments, counts.sum(1), length / _HOUR).astype(np.float32)
    popularity = _RESOLUTION * counts + usual[:, None]
    others = np.maximum(popularity[items, periods] - _RESOLUTION * weights, 0)
    return Offsets(np.log1p(popularity), periods, np.log1p(others).astype(np.float32))
