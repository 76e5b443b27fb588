"""Items that go stale. What is popular changes with the hour, and a user's taste does not.

So an item's popularity at the time of each event is given to the softmax as an offset. The vectors
are left to explain only who took what, and the saved model has the popularity of the last hours.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_HOUR = 3600
_RESOLUTION = 16  # what one event counts, so that less than one still shows in a catalogue
_MOST_PERIODS = 512
MOST_COUNTS = 30_000_000
_MEMORY = 6  # half-lives of popularity in one of what old events teach
_LEAST_EMPHASIS = 0.1
_LEAST_EVENTS = 100  # within a half-life
_STEP = 3


class Timed(NamedTuple):
    """Some of a log's events."""

    moments: np.ndarray
    items: np.ndarray
    weights: np.ndarray


def landmarks(moments: np.ndarray) -> np.ndarray:
    """The few that tell as much of a log's span and its half-lives as all of them do."""
    if len(moments) <= _LEAST_EVENTS:
        return moments
    latest = np.argpartition(moments, -_LEAST_EVENTS)[-_LEAST_EVENTS:]
    last_but_one = np.where(moments < moments.max(), moments, -np.inf).argmax()
    return moments[np.unique(np.r_[latest, last_but_one, moments.argmin()])]


def half_lives(moments: np.ndarray) -> list[float]:
    """Those worth trying, in hours, from long to short."""
    ages = (moments.max() - moments) / _HOUR
    found = []
    hours = ages.max() / _STEP
    while hours > 1e-3 and np.sum(ages < hours) >= _LEAST_EVENTS and np.any(ages[ages < hours]):
        found.append(float(f"{hours:.2g}"))
        hours /= _STEP
    return found


def _usual(marks: np.ndarray, totals: np.ndarray, hours: float) -> np.ndarray:
    """A trace of each item's whole count, which ranks the items that are not taken just now."""
    return totals * min(hours * _HOUR / max(np.ptp(marks), 1), 1)


def recent_events(
    parts: Iterable[Timed], marks: np.ndarray, totals: np.ndarray, hours: float
) -> np.ndarray:
    """Each item's popularity at the end of the log, whose `landmarks` are the `marks`."""
    end = marks.max()
    recent = np.zeros(len(totals))
    for moments, items, weights in parts:
        np.add.at(recent, items, weights * np.exp2((moments - end) / (hours * _HOUR)))
    return _RESOLUTION * recent + _usual(marks, totals, hours)


def emphasis(moments: np.ndarray, end: float, hours: float) -> np.ndarray:
    """The chance that an epoch trains on each event."""
    faded = np.exp2((moments - end) / (_MEMORY * hours * _HOUR))
    return np.maximum(faded, _LEAST_EMPHASIS).astype(np.float32)


class Offsets(NamedTuple):
    """Popularity, whose log is added to scores in training."""

    popularity: np.ndarray
    """`[items, periods]`"""
    end: float
    length: float
    """Of a period, in seconds. The first is the latest."""

    def periods(self, moments: np.ndarray) -> np.ndarray:
        return ((self.end - moments) // self.length).astype(np.int32)

    def of_items(self, items: np.ndarray) -> np.ndarray:
        return np.log1p(self.popularity[items])

    def of_events(self, events: Timed, periods: np.ndarray) -> np.ndarray:
        """Each event's own item's. The event is not counted, or it would give itself away."""
        others = self.popularity[events.items, periods] - _RESOLUTION * events.weights
        return np.log1p(np.maximum(others, 0)).astype(np.float32)


def offsets(
    parts: Iterable[Timed], marks: np.ndarray, count: int, hours: float, most_counts: int
) -> Offsets:
    """For periods of about a half-life, or longer ones if those take too many counts."""
    most = int(np.clip(most_counts // count, 2, _MOST_PERIODS))
    length = max(hours * _HOUR / np.log(2), np.ptp(marks) / (most - 1))
    found = Offsets(np.empty(0), marks.max(), length)
    width = int(found.periods(marks).max()) + 1
    sums = np.zeros(count * width)
    for moments, items, weights in parts:
        places = items.astype(np.int64) * width + found.periods(moments)
        np.add.at(sums, places, weights.astype(float))
    counts = sums.astype(np.float32).reshape(count, width)
    usual = _usual(marks, counts.sum(1), length / _HOUR).astype(np.float32)
    counts *= _RESOLUTION
    counts += usual[:, None]
    return found._replace(popularity=counts)
