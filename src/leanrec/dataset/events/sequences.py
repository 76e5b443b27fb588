"""A log of events that a retriever is ready to train on: one sequence for each user."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leanrec.dataset.events import recency
from leanrec.dataset.events.log import EventLog
from leanrec.dataset.events.recency import Offsets
from leanrec.dataset.events.split import Split
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.features.catalogue import ITEM, Catalogue
from leanrec.features.examples import Ragged
from leanrec.features.schema import Schema

HISTORY_LENGTH = 100
_POPULARITY_WEIGHT = 0.8  # the vectors also learn some of it, unless it changes with the hour


@dataclass(frozen=True, eq=False)
class SequenceDataset:
    """Its vocabulary's keys are the items' numbers. Every rank holds all of it."""

    log: EventLog
    split: Split
    repeats: bool
    world: ProcessGroup = SINGLE
    half_life: float = 0
    """Of an item's popularity, in hours. With 0, every event counts alike."""
    validates_in_sample: bool = False
    """Whether the held-out events are trained on too."""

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

    @cached_property
    def events(self) -> np.ndarray:
        """A mask of the log's events that are trained on."""
        return self.split.used & (self.validates_in_sample | ~self.split.held)

    @cached_property
    def sequences(self) -> Ragged:
        """Each user's items."""
        return Ragged(self.log.items, self.log.bounds).where(self.events)

    @property
    def rows(self) -> int:
        return len(self.sequences.items)

    @cached_property
    def weights(self) -> np.ndarray:
        """Of each training event as a target. Their mean is 1, but for those that are 0."""
        weights = (self.log.weights * self.split.targets)[self.events]
        return weights / np.float32(weights[weights > 0].mean() if weights.any() else 1)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        count = len(self.log.ids)
        counts = np.bincount(self.sequences.items, minlength=count).astype(float)
        return Vocabulary(np.arange(count), counts, np.array([0, count]), [False])

    @property
    def _timed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, float]:
        assert self.log.moments is not None
        moments = self.log.moments[self.events]
        return moments, self.sequences.items, self.weights, len(self.log.ids), self.half_life

    @cached_property
    def popularity(self) -> np.ndarray:
        """Each item's events, by their weight and their age."""
        if self.half_life:
            return recency.recent_events(*self._timed)
        return np.bincount(self.sequences.items, self.weights, len(self.log.ids))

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
    def offsets(self) -> Offsets:
        if self.half_life:
            return recency.offsets(*self._timed)
        logs = (self.popularity_weight * np.log1p(self.popularity)).astype(np.float32)
        return Offsets(logs[:, None], np.zeros(self.rows, np.int32), logs[self.sequences.items])

    @cached_property
    def emphasis(self) -> np.ndarray:
        """The chance that an epoch trains on each event."""
        if self.half_life:
            return recency.emphasis(self._timed[0], self.half_life)
        return np.ones(self.rows, np.float32)

    @cached_property
    def news(self) -> np.ndarray:
        """A mask of the training events that a fit which goes on from another has yet to learn."""
        return (self.split.held if self.validates_in_sample else self.log.fresh)[self.events]
