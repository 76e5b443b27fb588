"""Events in blocks of consecutive users, of which only a few need be in memory at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.io.spill import Shrunk, SpillFile

_MOST_SHUFFLED = 4_000_000  # of more places than this, only those that are drawn are listed


@dataclass(frozen=True, eq=False)
class Events:
    """Some users' events: user after user, and each user's from the oldest on."""

    bounds: np.ndarray
    """Where each user's events start."""
    items: np.ndarray
    weights: np.ndarray
    fresh: np.ndarray
    """A mask of the events that no earlier run has learned."""
    firsts: np.ndarray
    """A mask of each user's first event with each item."""
    moments: np.ndarray | None = None
    """Seconds by a clock, or else positions."""

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def users(self) -> np.ndarray:
        """Each event's user, counted from the first one here."""
        return np.repeat(np.arange(len(self.bounds) - 1, dtype=np.int32), np.diff(self.bounds))

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that have a value for each event."""
        names = "items", "weights", "fresh", "firsts", "moments"
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    def of_users(self, users: np.ndarray) -> tuple["Events", np.ndarray]:
        """These users' events, and the places that they have here."""
        every = np.arange(len(self))
        places, bounds = Ragged.of_slices(every, self.bounds[users], self.bounds[users + 1])
        return Events(bounds, **{n: values[places] for n, values in self.columns().items()}), places

    def between(self, first: int, last: int) -> "Events":
        """The events of the users from `first` up to `last`."""
        bounds = self.bounds[first : last + 1]
        columns = {name: values[bounds[0] : bounds[-1]] for name, values in self.columns().items()}
        return Events(bounds - bounds[0], **columns)

    @classmethod
    def join(cls, parts: Sequence["Events"]) -> "Events":
        """The parts' users end to end."""
        if len(parts) == 1:
            return parts[0]
        bounds = np.r_[0, np.cumsum(np.concatenate([np.diff(part.bounds) for part in parts]))]
        names = parts[0].columns()
        return cls(bounds, **{n: np.concatenate([getattr(p, n) for p in parts]) for n in names})


class Blocks:
    """All of a log's events. A place counts events, and a user's number users, over all blocks.

    With no spill file, the blocks stay in memory as they are.
    """

    def __init__(self, blocks: Iterable[Events], spill_file: SpillFile | None = None) -> None:
        self.stored: list[dict[str, Any]] = []
        """Each block's arrays, or what `np.asarray` reads them from."""
        sizes = [(0, 0)]
        for events in blocks:
            arrays: dict[str, Any] = {"bounds": events.bounds, **events.columns()}
            if spill_file:
                arrays = {name: Shrunk(values, spill_file) for name, values in arrays.items()}
            self.stored.append(arrays)
            sizes.append((len(events.bounds) - 1, len(events)))
        self.first_users, self.starts = np.cumsum(sizes, 0).T

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, at: int) -> Events:
        return Events(**{name: np.asarray(values) for name, values in self.stored[at].items()})

    def __iter__(self) -> Iterator[Events]:
        return map(self.__getitem__, range(len(self)))

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    def lengths(self) -> np.ndarray:
        """How many events each user has."""
        return np.concatenate([np.diff(np.asarray(block["bounds"])) for block in self.stored])

    def of_users(self, users: np.ndarray) -> tuple[Events, np.ndarray]:
        """The events of some users, whose numbers rise, and the places of those events."""
        parts = []
        places = []
        for at, own in enumerate(_by_block(users, self.first_users)):
            if len(own) or not at:
                events, found = self[at].of_users(own)
                parts.append(events)
                places.append(found + self.starts[at])
        return Events.join(parts), np.concatenate(places)

    def owners(self, places: np.ndarray) -> np.ndarray:
        """The user of the event at each place."""
        return np.searchsorted(np.cumsum(self.lengths()), places, "right")

    def groups(self, most: int, random: np.random.Generator | None = None) -> list[np.ndarray]:
        """The blocks' numbers in even groups of about `most` events or fewer, shuffled if asked."""
        order = np.arange(len(self)) if random is None else random.permutation(len(self))
        sizes = np.diff(self.starts)[order]
        count = -(-self.rows // most)
        groups = (np.cumsum(sizes) - sizes) * count // self.rows
        return [np.sort(own) for own in np.split(order, np.flatnonzero(np.diff(groups)) + 1)]


def _by_block(values: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """Rising values as those of each block, counted from its start."""
    parts = np.split(values, np.searchsorted(values, starts[1:-1]))
    return [part - start for part, start in zip(parts, starts, strict=False)]


class Mask:
    """A bit for each of a log's events."""

    def __init__(self, blocks: Blocks, masks: Iterable[np.ndarray]) -> None:
        self._starts = blocks.starts
        self._bits = [np.packbits(mask) for mask in masks]
        self._before = np.cumsum([0, *(int(np.bitwise_count(bits).sum()) for bits in self._bits)])
        self.count = int(self._before[-1])

    @classmethod
    def of(cls, blocks: Blocks, test: Callable[[Events], np.ndarray]) -> Self:
        return cls(blocks, map(test, blocks))

    @classmethod
    def at(cls, blocks: Blocks, places: np.ndarray) -> Self:
        """The mask of some rising places."""

        def mask(own: np.ndarray, size: int) -> np.ndarray:
            found = np.zeros(size, bool)
            found[own] = True
            return found

        return cls(blocks, map(mask, _by_block(places, blocks.starts), np.diff(blocks.starts)))

    def __getitem__(self, block: int) -> np.ndarray:
        size = self._starts[block + 1] - self._starts[block]
        return np.unpackbits(self._bits[block], count=size).view(bool)

    def draw(self, most: int, random: np.random.Generator) -> np.ndarray:
        """Up to `most` of its places, in a random order."""
        if self.count <= _MOST_SHUFFLED:
            picks = random.permutation(self.count)[:most]
        else:
            picks = random.choice(self.count, most, replace=False)
        order = np.argsort(picks)
        places = np.empty_like(picks)
        places[order] = np.concatenate(
            [
                self._starts[at] + np.flatnonzero(self[at])[own]
                for at, own in enumerate(_by_block(picks[order], self._before))
            ]
        )
        return places
