"""Counter features: how often a combination of values was positive and negative in training.

A combination has no embedding of its own. Its two counts pick one of a few levels, and the level
is the ID that the network embeds. So a combination that was seen once is already of use.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.section import Tree, encode, expect

# With finer steps, a network finds a training row's own label in the count that leaves it out.
_STEPS = np.array([1, 2, 4, 8, 32])
LEVELS = (len(_STEPS) + 1) ** 2


def levels(rows: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The level of each pair of counts. Level 0 says that nothing is known."""
    good, bad = (np.searchsorted(_STEPS, n, side="right") for n in (positives, rows - positives))
    return good * (len(_STEPS) + 1) + bad


@dataclass(frozen=True)
class Counters:
    """The stored combinations of each counter, as one vocabulary each, and each row's level."""

    index: KeyIndex
    levels: np.ndarray

    @classmethod
    def build(
        cls, keys: list[np.ndarray], levels: list[np.ndarray], loose_bits: int | None = None
    ) -> Self:
        """`loose_bits` are as for `KeyIndex.build`."""
        index = KeyIndex.build(keys, [True] * len(keys), loose_bits)
        by_row = np.zeros(index.rows, np.uint8)
        for counter, (own, level) in enumerate(zip(keys, levels, strict=True)):
            by_row[index.find_in(counter, own)] = level
        return cls(index, by_row)

    def of(self, counter: int, keys: np.ndarray) -> np.ndarray:
        """The levels of one counter's combinations."""
        return self.levels[self.index.find_in(counter, keys)]

    @cached_property
    def encoded(self) -> bytes:
        """The stored form."""
        return encode({"keys": self.index.state(), "levels": self.levels})

    @classmethod
    def from_state(cls, state: Tree, count: int) -> Self:
        """The `count` counters that `state` describes. Raises ValueError if it is inconsistent."""
        index = KeyIndex.from_state(state["keys"])
        if len(index.starts) != count + 1:
            raise ValueError("counters that do not match the columns")
        return cls(index, expect(state["levels"], "u1", index.rows))
