"""A retriever's encoder as plain data: how a history becomes a query."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from leanrec.storage.section import Tree, expect
from leanrec.storage.weights import unpack_weights

RETRIEVER = "retriever"
"""Its name, as `--model` gives it."""


def encoder_shapes(views: int, dim: int, hidden: tuple[int, ...]) -> list[list[int]]:
    """A linear map of the views, and then any tower: each layer and its bias, and a last matrix."""
    shapes = [[dim, views * dim]]
    for inputs, units in pairwise([views * dim, *hidden]):
        shapes += [[units, inputs], [units]]
    return [*shapes, [dim, hidden[-1]]] if hidden else shapes


@dataclass(frozen=True)
class Encoder:
    """An item's score is `query . vector + bias + popularity_weight * log(share of the events)`."""

    decays: np.ndarray
    """Of each view of the history. The single decay 1 reads it as a set."""
    scale: float
    """The length of a query."""
    popularity_weight: float
    weights: list[np.ndarray]
    """As `encoder_shapes` lists them."""

    @property
    def ordered(self) -> bool:
        return bool((self.decays != 1).any())

    @property
    def dim(self) -> int:
        return len(self.weights[0])

    def settings(self) -> np.ndarray:
        """The stored form of all but the weights."""
        return np.array([self.scale, self.popularity_weight, *self.decays], np.float32)

    @classmethod
    def from_state(cls, dense: Tree, dim: int, hidden: tuple[int, ...]) -> Self:
        """Raises ValueError if the section is inconsistent."""
        settings = expect(dense["encoder"], "f4", -1)
        decays = settings[2:]
        if not dim or not 0 <= decays.min() <= decays.max() <= 1:
            raise ValueError("an inconsistent encoder")
        weights = unpack_weights(dense, encoder_shapes(len(decays), dim, hidden))
        return cls(decays, settings[0].item(), settings[1].item(), weights)
