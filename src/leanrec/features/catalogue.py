"""What a model trained on events knows about its users and items."""

import json
import zlib
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from leanrec.features import cells as reading
from leanrec.features.examples import Ragged
from leanrec.kernels.ids import bits
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.section import Tree, encode, expect

USER, ITEM, HISTORY = range(3)
"""The columns and fields of a model trained on events. The third is there only if it is used."""
HISTORY_LENGTH = 20

HISTORY_LENGTH = 20
_STEPS_PER_OCTAVE = 8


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


class Catalogue:
    """Items are numbered from the most popular down.

    `ids` are their real IDs. `popularity` is each one's events on a logarithmic scale, in a byte.
    `features` lists each item's side features, as numbers below `feature_count`. `histories` lists
    the latest items of each row of `users`. Lists are at most 255 long.
    """

    def __init__(
        self,
        ids: list[int | str],
        popularity: np.ndarray,
        users: KeyIndex,
        histories: Ragged | None,
        features: Ragged | None,
        feature_count: int,
        history_length: int = HISTORY_LENGTH,
    ) -> None:
        self.history_length = history_length
        """How many of a user's latest items the model reads."""
        self.ids = ids
        self._popularity = popularity
        self.users = users
        self.histories = histories
        self.features = features
        self.feature_count = feature_count
        self.keys = reading.keys(pa.array(map(str, ids), pa.large_string()))
        self._by_key = np.argsort(self.keys)
        self._sorted = self.keys[self._by_key]

    @staticmethod
    def popularity_of(events: np.ndarray) -> np.ndarray:
        return np.rint(np.log2(events + 1) * _STEPS_PER_OCTAVE).clip(max=255).astype(np.uint8)

    @property
    def popular_scores(self) -> np.ndarray:
        """The log of each item's share of the events: the ranking scores of an unknown user."""
        events = np.exp2(self._popularity / _STEPS_PER_OCTAVE)
        return np.log(events / events.sum()).astype(np.float32)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The number of each item, or -1 for one that is not listed."""
        at = np.searchsorted(self._sorted, keys).clip(max=len(self.ids) - 1)
        return np.where(self._sorted[at] == keys, self._by_key[at], -1)

    def user_rows(self, keys: np.ndarray) -> np.ndarray:
        """Each user's row, or 0 for an unknown one."""
        return self.users.find(keys, np.array([0, len(keys)]))

    def history_of(self, users: np.ndarray) -> Ragged:
        """The keys of the users' latest items."""
        assert self.histories is not None
        items, offsets = self.histories.take(self.user_rows(users))
        return Ragged(self.keys[items], offsets)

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
        text = json.dumps(self.ids, separators=(",", ":"), ensure_ascii=False).encode()
        return encode(
            {
                "ids": np.frombuffer(zlib.compress(text, 9), np.uint8),
                "popularity": self._popularity,
                "users": self.users.state(),
                "histories": _pack(self.histories, len(self.ids)),
                "history_length": self.history_length,
                "features": _pack(self.features, self.feature_count),
                "feature_count": self.feature_count,
            }
        )

    @classmethod
    def from_state(cls, state: Tree) -> Self:
        """The catalogue that `state` describes. Raises ValueError if it is inconsistent."""
        ids = json.loads(zlib.decompress(state["ids"]))
        users = KeyIndex.from_state(state["users"])
        if not ids or len(users.starts) != 2 or state["history_length"] not in range(1, 256):
            raise ValueError("an inconsistent catalogue")
        return cls(
            ids,
            expect(state["popularity"], "u1", len(ids)),
            users,
            _unpack(state["histories"], users.rows, len(ids)),
            _unpack(state["features"], len(ids), state["feature_count"]),
            state["feature_count"],
            state["history_length"],
        )
