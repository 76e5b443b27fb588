"""What a model trained on events knows about its users and items."""

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from leanrec.features.examples import Ragged
from leanrec.features.schema import Column
from leanrec.kernels.ids import bits
from leanrec.kernels.ids.hashing import MISSING
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.section import Tree, encode, expect

USER, ITEM, HISTORY = range(3)
"""The columns and fields of a model trained on events. The third is there only if it is used."""
HISTORY_LENGTH = 20

_STEPS_PER_OCTAVE = 8
_EXACT_ITEMS = 1000  # the most popular. The others' popularity is kept in coarser steps.
_COARSE_STEP = 4
_LEADERS = 50
_TIE_BREAK = 1e-4


def _pack(lists: Ragged | None, limit: int) -> Tree | None:
    if lists is None:
        return None
    widths = np.full(len(lists.items), limit.bit_length(), np.uint8)
    return {
        "lengths": np.diff(lists.offsets).astype(np.uint8),
        "items": bits.pack(lists.items, widths),
    }


def _unpack(state: Tree | None, count: int, limit: int) -> Ragged | None:
    if state is None:
        return None
    lengths = expect(state["lengths"], "u1", count).astype(np.int64)
    items = bits.unpack(
        expect(state["items"], "u1", -1), np.full(lengths.sum(), limit.bit_length(), "u1")
    )
    if items.max(initial=0) >= max(limit, 1):
        raise ValueError("a catalogue entry that points nowhere")
    return Ragged.of(items.astype(np.int32), lengths)


def _deflated(values: object) -> np.ndarray:
    text = json.dumps(values, separators=(",", ":"), ensure_ascii=False).encode()
    return np.frombuffer(zlib.compress(text, 9), np.uint8)


def _as_steps(ids: list[int | str]) -> object:
    """Integers as the step from each to the next, which for sorted ones takes almost nothing."""
    if not all(type(one) is int and abs(one) < 2**62 for one in ids):
        return ids
    return {"steps": np.diff(np.array(ids, np.int64), prepend=0).tolist()}


def keys_of(column: Column, ids: list[int | str]) -> np.ndarray:
    """The key of each item's ID."""
    return column.keys(pa.array(map(str, ids), pa.large_string(), size=len(ids)))[0]


def tag_keys(column: Column, cells: pa.Array) -> np.ndarray:
    """The keys of an item column's cells. A number with no buckets is known by its very value."""
    if column.role != "numeric" or column.edges:
        return column.keys(cells)[0]
    values = column.values(cells) + 0.0  # -0 is 0
    return np.where(np.isnan(values), MISSING, values.view(np.int64))


class Attribute(NamedTuple):
    """Some values of one column of the items. Each is a tag."""

    column: Column
    keys: list[int]


@dataclass(frozen=True, eq=False)
class Catalogue:
    """An item's number is its place in `ids`, the real IDs. Lists are at most 255 long."""

    column: Column
    """The items', as the schema has it."""
    ids: list[int | str]
    popularity: np.ndarray
    """Each item's events on a logarithmic scale, in a byte."""
    users: KeyIndex
    histories: Ragged | None = None
    """The latest items of each row of `users`."""
    tags: Ragged | None = None
    """Each item's tags, which are numbered through `attributes`."""
    feature_count: int = 0
    """The tags below this have vectors, and are the side features. The others only filter."""
    attributes: tuple[Attribute, ...] = ()
    history_length: int = HISTORY_LENGTH
    """How many of a user's latest items the model reads."""
    time: Column | None = None
    """The column that put the training events in order."""
    repeats: bool = False
    """Whether an item that a user has taken may be recommended again."""
    leaders: tuple[int, ...] = ()
    """The most popular items in their exact order, which a byte cannot tell."""

    @staticmethod
    def leaders_of(events: np.ndarray) -> tuple[int, ...]:
        return tuple(np.argsort(-events, kind="stable")[:_LEADERS].tolist())

    @staticmethod
    def popularity_of(events: np.ndarray) -> np.ndarray:
        steps = np.rint(np.log2(events + 1) * _STEPS_PER_OCTAVE).clip(max=255)
        if len(steps) > _EXACT_ITEMS:
            least = np.partition(steps, -_EXACT_ITEMS)[-_EXACT_ITEMS]
            coarse = np.minimum(np.rint(steps / _COARSE_STEP) * _COARSE_STEP, least)
            steps = np.where(steps < least, coarse, steps)
        return steps.astype(np.uint8)

    @cached_property
    def popular_scores(self) -> np.ndarray:
        """The log of each item's share of the events: the ranking scores of an unknown user."""
        events = np.exp2(self.popularity / _STEPS_PER_OCTAVE)
        scores = np.log(events / events.sum()).astype(np.float32)
        scores[list(self.leaders)] += _TIE_BREAK * np.arange(len(self.leaders), 0, -1)
        return scores

    @cached_property
    def keys(self) -> np.ndarray:
        return keys_of(self.column, self.ids)

    @cached_property
    def _lookup(self) -> tuple[KeyIndex, np.ndarray]:
        index = KeyIndex.build([np.unique(self.keys)], [False])
        numbers = np.full(index.rows, -1)
        numbers[index.find_in(0, self.keys)] = np.arange(len(self.ids))
        return index, numbers

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The number of each item, or -1 for one that is not listed."""
        index, numbers = self._lookup
        return numbers[index.find_in(0, keys)]

    def user_rows(self, keys: np.ndarray) -> np.ndarray:
        """Each user's row, or 0 for an unknown one."""
        return self.users.find_in(0, keys)

    def history_of(self, users: np.ndarray) -> Ragged:
        """The keys of the users' latest items."""
        assert self.histories is not None
        items, offsets = self.histories.take(self.user_rows(users))
        return Ragged(self.keys[items], offsets)

    @cached_property
    def features(self) -> Ragged | None:
        """Each item's side features."""
        if self.tags is None or not self.feature_count:
            return None
        return self.tags.where(self.tags.items < self.feature_count)

    def features_of(self, keys: np.ndarray) -> Ragged:
        """The items' side features. An item that is not listed has none."""
        assert self.features is not None
        places = self.places(keys)
        listed = self.features.take(places[places >= 0])
        lengths = np.zeros(len(keys), np.int64)
        lengths[places >= 0] = np.diff(listed.offsets)
        return Ragged.of(listed.items, lengths)

    @cached_property
    def encoded(self) -> bytes:
        """The stored form."""
        described = [[one.model_dump(exclude_none=True), keys] for one, keys in self.attributes]
        tag_count = sum(len(one.keys) for one in self.attributes)
        return encode(
            {
                "ids": _deflated(_as_steps(self.ids)),
                "popularity": self.popularity,
                "users": self.users.state(),
                "histories": _pack(self.histories, len(self.ids)),
                "history_length": self.history_length,
                "features": _pack(self.tags, tag_count),
                "feature_count": self.feature_count,
                "attributes": _deflated(described) if described else None,
                "time": self.time and self.time.model_dump(exclude_none=True),
                "repeats": self.repeats,
                "leaders": self.leaders,
            }
        )

    @classmethod
    def from_state(cls, state: Tree, column: Column) -> Self:
        """The catalogue that `state` describes. Raises ValueError if it is inconsistent."""
        ids = json.loads(zlib.decompress(state["ids"]))
        if isinstance(ids, dict):
            ids = np.cumsum(np.array(ids["steps"], np.int64)).tolist()
        stored = state["attributes"]
        described = [] if stored is None else json.loads(zlib.decompress(stored))
        attributes = tuple(Attribute(Column(**one), list(keys)) for one, keys in described)
        tag_count = sum(len(one.keys) for one in attributes) or state["feature_count"]
        users = KeyIndex.from_state(state["users"])
        if not ids or len(users.starts) != 2 or state["history_length"] not in range(1, 256):
            raise ValueError("an inconsistent catalogue")
        return cls(
            column,
            ids,
            expect(state["popularity"], "u1", len(ids)),
            users,
            _unpack(state["histories"], users.rows, len(ids)),
            _unpack(state["features"], len(ids), tag_count),
            state["feature_count"],
            attributes,
            state["history_length"],
            state["time"] and Column(**state["time"]),
            bool(state["repeats"]),
            tuple(range(len(ids))[item] for item in state["leaders"]),
        )
