"""What a vocabulary's keys have in common, as weights on a few shared vectors.

A table that is trained through a basis is still stored as one row for each key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.features.schema import Column

_LEAST_BUCKETS = 4
_MOST_STEPS = 12
_LEAST_KEYS = 3  # that have a value, for it to be worth a vector
import os

_E = lambda n, d: float(os.environ.get(n, d))


class KeyBasis(NamedTuple):
    """The vector of `keys[k]` is `own` times a row of its own, and a weighted sum of shared ones.

    List `k` of the `terms` numbers those, below `size`, and `weights` has one for each term.
    """

    keys: np.ndarray
    terms: Ragged
    weights: np.ndarray
    size: int
    own: float


def of_buckets(column: Column) -> KeyBasis | None:
    """A slope and some soft steps, so that neighbouring buckets learn together.

    This is the piecewise-linear encoding of Gorishniy et al., On Embeddings for Numerical Features
    in Tabular Deep Learning, NeurIPS 2022, with a bucket's place for its value.
    """
    count = len(column.edges) + 1
    if count < _LEAST_BUCKETS or _E("OWN", 0.5) == 0:
        return None
    places = np.linspace(-1, 1, count)[:, None]
    steps = min(count // 2, _MOST_STEPS)
    middles = (2 * np.arange(steps) + 1) / steps - 1
    rises = np.clip((places - middles) * steps, -1, 1)
    weights = np.hstack(
        [places * _E("SLOPE", 1), (rises - rises.mean(0)) * _E("STEP", 1) / steps**0.5]
    )
    size = weights.shape[1]
    terms = Ragged.of(np.tile(np.arange(size, dtype=np.int32), count), np.full(count, size))
    return KeyBasis(np.arange(count), terms, np.float32(weights).ravel(), size, _E("OWN", 0.5))


def of_values(keys: np.ndarray, fields: Sequence[np.ndarray | Ragged]) -> KeyBasis:
    """A vector for each value that some keys share. A field has a value or a list for each key."""
    owners = []
    terms = []
    weights = []
    size = 0
    for field in fields:
        lists = field if isinstance(field, Ragged) else Ragged(field, np.arange(len(keys) + 1))
        _, values, counts = np.unique(lists.items, return_inverse=True, return_counts=True)
        shared = (counts >= _LEAST_KEYS) & (counts <= len(keys) / 2)  # the usual value is the zero
        kept = shared[values]
        owners.append(lists.owners()[kept])
        terms.append(size + np.cumsum(shared)[values[kept]] - 1)
        weights.append(np.diff(lists.offsets)[owners[-1]] ** -0.5)
        size += int(shared.sum())
    owner = np.concatenate(owners)
    order = np.argsort(owner, kind="stable")
    lists = Ragged.of(
        np.concatenate(terms, dtype=np.int32)[order], np.bincount(owner, None, len(keys))
    )
    scale = _E("FOLD", 1) * len(fields) ** -0.5
    return KeyBasis(
        keys, lists, (scale * np.concatenate(weights)[order]).astype(np.float32), size, 1
    )
