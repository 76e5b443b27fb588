"""A log of events that a retriever is ready to train on: one sequence for each user."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leanrec.dataset.events import recency
from leanrec.dataset.events.log import EventLog
from leanrec.dataset.events.recency import Offsets, Timed
from leanrec.dataset.events.split import Split
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.features.catalogue import ITEM, Catalogue
from leanrec.features.examples import Ragged
from leanrec.features.schema import Schema

HISTORY_LENGTH = 100
_POPULARITY_WEIGHT = 0.8  # the vectors also learn some of it, unless it changes with the hour
_COUNT_BYTES = 30  # of an item in a period, while it is summed and in two fits


class Window(NamedTuple):
    """The training events of some users."""

    sequences: Ragged
    """Each user's items."""
    weights: np.ndarray
    """Of each event as a target. Over the log their mean is 1, but for those that are 0."""
    news: np.ndarray
    """A mask of the events that a fit which goes on from another has yet to learn."""
    moments: np.ndarray | None

    @property
    def timed(self) -> Timed:
        assert self.moments is not None
        return Timed(self.moments, self.sequences.items, self.weights)

    @classmethod
    def join(cls, parts: list["Window"]) -> "Window":
        if len(parts) == 1:
            return parts[0]
        sequences, weights, news, moments = zip(*parts, strict=True)
        timed = None if moments[0] is None else np.concatenate(moments)
        return cls(Ragged.join(sequences), np.concatenate(weights), np.concatenate(news), timed)


class _Totals(NamedTuple):
    """Of all the training events."""

    mean_weight: np.float32
    counts: np.ndarray
    """Each item's events."""
    weights: np.ndarray
    """The same, by their weight."""
    marks: np.ndarray
    """The `recency.landmarks` of their moments."""


@dataclass(frozen=True, eq=False)
class SequenceDataset:
    """Its vocabulary's keys are the items' numbers. Every rank has all of it."""

    log: EventLog
    split: Split
    repeats: bool
    world: ProcessGroup = SINGLE
    half_life: float = 0
    """Of an item's popularity, in hours. With 0, every event counts alike."""
    validates_in_sample: bool = False
    """Whether the held-out events are trained on too."""
    known_totals: dict[bool, _Totals] = field(default_factory=dict)
    """Shared with the copies that differ in their half-life, which spares them two passes."""

    @cached_property
    def whole(self) -> "SequenceDataset":
        """The same with the held-out events among the training events."""
        return self if self.validates_in_sample else replace(self, validates_in_sample=True)

    @property
    def ordered(self) -> bool:
        return self.log.time is not None

    @cached_property
    def schema(self) -> Schema:
        schema = self.log.schema
        item = schema.columns[ITEM]
        history = item.model_copy(update={"name": "history", "role": "list"})
        return schema.changed(
            columns=(*schema.columns, history), histories=(("history", item.name),)
        )

    def _read(self, block: int, mean_weight: np.float32) -> Window:
        events = self.log.blocks[block]
        rules = self.split.rules
        held = self.split.held[block]
        kept = rules.used(events) & (self.validates_in_sample | ~held)
        picks = slice(None) if kept.all() else kept
        return Window(
            Ragged(events.items, events.bounds).where(kept),
            (events.weights * rules.targets(events))[picks] / mean_weight,
            (held if self.validates_in_sample else events.fresh)[picks],
            None if events.moments is None else events.moments[picks],
        )

    def _count(self) -> _Totals:
        blocks = range(len(self.log.blocks))
        total = 0.0
        targets = 0
        for block in blocks:
            weights = self._read(block, np.float32(1)).weights
            total += float(weights[weights > 0].sum())
            targets += int(np.count_nonzero(weights))
        mean = np.float32(total / targets if targets else 1)
        counts, weighted = np.zeros((2, len(self.log.ids)))
        marks = np.empty(0)
        for window in (self._read(block, mean) for block in blocks):
            np.add.at(counts, window.sequences.items, 1.0)
            np.add.at(weighted, window.sequences.items, window.weights.astype(float))
            if self.log.has_clock:
                marks = recency.landmarks(np.r_[marks, window.timed.moments])
        return _Totals(mean, counts, weighted, marks)

    @property
    def _totals(self) -> _Totals:
        if self.validates_in_sample not in self.known_totals:
            self.known_totals[self.validates_in_sample] = self._count()
        return self.known_totals[self.validates_in_sample]

    @cached_property
    def _only(self) -> Window:
        return self._read(0, self._totals.mean_weight)

    def window(self, blocks: Iterable[int]) -> Window:
        """The training events in these blocks of the log."""
        if not self.log.streams:
            return self._only
        return Window.join([self._read(block, self._totals.mean_weight) for block in blocks])

    def windows(self) -> Iterator[Window]:
        """All the training events, a block at a time."""
        return (self.window([block]) for block in range(len(self.log.blocks)))

    @cached_property
    def sequences(self) -> Ragged:
        """Each user's items or, of a log that streams, those of a sample of the users."""
        groups = self.log.blocks.groups(self.log.allowance.window, np.random.default_rng(0))
        return self.window(groups[0]).sequences

    @cached_property
    def rows(self) -> int:
        return int(self._totals.counts.sum())

    @cached_property
    def vocabulary(self) -> Vocabulary:
        count = len(self.log.ids)
        return Vocabulary(np.arange(count), self._totals.counts, np.array([0, count]), [False])

    def half_lives(self) -> list[float]:
        """Those worth trying, in hours."""
        return recency.half_lives(self._totals.marks)

    def _timed(self) -> Iterator[Timed]:
        return (window.timed for window in self.windows())

    @cached_property
    def popularity(self) -> np.ndarray:
        """Each item's events, by their weight and their age."""
        totals = self._totals
        if self.half_life:
            return recency.recent_events(
                self._timed(), totals.marks, totals.weights, self.half_life
            )
        return totals.weights

    @property
    def popularity_weight(self) -> float:
        return 1 if self.half_life else _POPULARITY_WEIGHT

    @cached_property
    def catalogue(self) -> Catalogue:
        """A newly listed item is taken to be as popular as the item of a typical event."""
        ranked = np.sort(self.popularity)
        typical = ranked[np.searchsorted(np.cumsum(ranked), ranked.sum() / 2)]
        events = np.maximum(self.popularity, self.log.novelty * typical)
        return replace(self.log.catalogue(events, self.repeats), history_length=HISTORY_LENGTH)

    @cached_property
    def _offsets(self) -> Offsets:
        most = recency.MOST_COUNTS
        if self.log.streams:
            allowance = self.log.allowance
            most = min(most, (allowance.chunk + allowance.buffer) // _COUNT_BYTES)
        count = len(self.log.ids)
        return recency.offsets(self._timed(), self._totals.marks, count, self.half_life, most)

    @cached_property
    def _steady_offsets(self) -> np.ndarray:
        return (self.popularity_weight * np.log1p(self.popularity)).astype(np.float32)

    def item_offsets(self, items: np.ndarray) -> np.ndarray:
        """`[items, periods]`: the log of popularity, as it is added to scores in training."""
        if self.half_life:
            return self._offsets.of_items(items)
        return self._steady_offsets[items, None]

    def event_offsets(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Each event's period, and the offset of its own item."""
        if self.half_life:
            periods = self._offsets.periods(window.timed.moments)
            return periods, self._offsets.of_events(window.timed, periods)
        items = window.sequences.items
        return np.zeros(len(items), np.int32), self._steady_offsets[items]

    def emphasis(self, window: Window) -> np.ndarray:
        """The chance that an epoch trains on each event."""
        if self.half_life:
            return recency.emphasis(window.timed.moments, self._totals.marks.max(), self.half_life)
        return np.ones(len(window.weights), np.float32)

    @cached_property
    def exposure(self) -> np.ndarray:
        """How many of each item's events an epoch trains on."""
        if not self.half_life:
            return self._totals.counts
        counts = np.zeros(len(self.log.ids))
        for window in self.windows():
            np.add.at(counts, window.sequences.items, self.emphasis(window).astype(float))
        return counts
