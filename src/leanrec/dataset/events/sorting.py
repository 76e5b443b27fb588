"""Putting events in order, user after user, in bounded memory.

A log that fits is sorted at once. Of a larger one, each chunk is sorted by user and spilled. A
range of users then takes one slice of every chunk, and is sorted as a small log is.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from leanrec.dataset.events.blocks import Blocks, Events
from leanrec.dataset.memory import Allowance
from leanrec.errors import DataError
from leanrec.io.spill import Shrunk, SpillFile
from leanrec.runtime.recommending.events import first_times, in_order

Columns = dict[str, np.ndarray]
"""`users`, `items`, `weights`, `fresh` and perhaps `moments`, in which NaN is a missing time."""

_BLOCKS_PER_WINDOW = 64  # users are numbered as they first appear, so a window mixes many blocks
_BLOCKS_PER_SORT = 24


def _cuts(lengths: np.ndarray, size: int) -> np.ndarray:
    """The first user of each range of about `size` events, and the number of users."""
    ends = np.cumsum(lengths)
    firsts = np.searchsorted(ends, np.arange(0, ends[-1], size), "right")
    return np.unique(np.r_[firsts, len(lengths)])


class Sorter:
    """With `by_position`, fresh events come after all the others, as each file may count anew."""

    def __init__(self, allowance: Allowance, most: float, by_position: bool) -> None:
        self._allowance = allowance
        self._most = most
        self._by_position = by_position
        self._waiting: list[Columns] = []
        self._spilled: list[dict[str, Shrunk]] = []
        self._spill_file = SpillFile()
        self._rows = 0
        self._lengths = np.zeros(0, np.int64)
        self._earliest_fresh = math.inf
        self._latest_old = -math.inf
        self._lacks_times = False

    def add(self, columns: Columns) -> None:
        """Take events, of which all or none are fresh."""
        if (moments := columns.get("moments")) is not None:
            if columns["fresh"][0]:
                self._earliest_fresh = np.fmin.reduce(moments, initial=self._earliest_fresh)
                self._lacks_times |= bool(np.isnan(moments).any())
            else:
                self._latest_old = max(self._latest_old, moments.max())
        self._waiting.append(columns)
        self._rows += len(columns["users"])
        waiting = sum(len(one["users"]) for one in self._waiting)
        if self._rows > self._most and waiting >= self._allowance.window // 4:
            self._spill()

    def _joined(self) -> Columns:
        parts = self._waiting
        self._waiting = []
        return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    def _spill(self) -> None:
        columns = self._joined()
        order = np.argsort(columns["users"], kind="stable")
        self._spilled.append({n: Shrunk(v[order], self._spill_file) for n, v in columns.items()})
        lengths = np.bincount(columns["users"], minlength=len(self._lengths))
        lengths[: len(self._lengths)] += self._lengths
        self._lengths = lengths

    def _settle_times(self, moments: np.ndarray, fresh: np.ndarray) -> None:
        """An event with no time counts as older than the others."""
        earliest = self._earliest_fresh - self._lacks_times
        earliest = earliest if math.isfinite(earliest) else 0
        moments[np.isnan(moments)] = earliest
        if self._by_position:
            moments[fresh] += max(self._latest_old + 1 - earliest, 0)

    def _sorted(self) -> Events:
        """The waiting events. Every user between the first and the last has one."""
        columns = self._joined()
        users = columns.pop("users")
        if "moments" in columns:
            self._settle_times(columns["moments"], columns["fresh"])
        order = in_order(users, columns["items"], columns.get("moments"))
        users = users[order]
        users -= users[0]
        columns = {name: columns.pop(name)[order] for name in list(columns)}
        bounds = np.r_[0, np.cumsum(np.bincount(users))]
        return Events(bounds, firsts=first_times(users, columns["items"]), **columns)

    def _merged(self) -> Iterator[Events]:
        if (longest := self._lengths.max()) > self._most:
            raise DataError(
                f"One user has {longest:,} events, and a user's must fit in memory together. "
                "Raise --memory, or leave that user out."
            )
        size = max(self._allowance.window // _BLOCKS_PER_WINDOW, 1)
        cuts = _cuts(self._lengths, size * _BLOCKS_PER_SORT)
        places = [np.searchsorted(chunk["users"][:], cuts) for chunk in self._spilled]
        for at in range(len(cuts) - 1):
            self._waiting = [
                {name: values[own[at] : own[at + 1]] for name, values in chunk.items()}
                for chunk, own in zip(self._spilled, places, strict=True)
            ]
            events = self._sorted()
            for first, last in pairwise(_cuts(np.diff(events.bounds), size)):
                yield events.between(first, last)

    def blocks(self) -> Blocks:
        """One block in memory, or many in a spill file."""
        if self._rows <= self._most:
            return Blocks([self._sorted()])
        if self._waiting:
            self._spill()
        return Blocks(self._merged(), SpillFile())
