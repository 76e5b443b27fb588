"""What a vocabulary's keys have in common, as weights on a few shared vectors.

A table that is trained through a basis is still stored as one row for each key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.objectives.groups import smoothed_shares

_LEAST_BUCKETS = 4
_MOST_STEPS = 12
_STEP_WEIGHT = 1.5  # of all the steps, beside the slope
_FEW_COLUMNS = 6
_SURE = 2.5  # standard errors
_LEAST_PEAKS = 3
_LEAST_KEYS = 3  # that have a value, for it to be worth a vector


class KeyBasis(NamedTuple):
    """The vector of `keys[k]` is `own` times a row of its own, and a weighted sum of shared ones.

    List `k` of the `terms` numbers those, below `size`, and `weights` has one for each term.
    """

    keys: np.ndarray
    terms: Ragged
    weights: np.ndarray
    size: int
    own: float


def _is_rough(rows: np.ndarray, sums: np.ndarray) -> bool:
    """Whether the label often jumps from a bucket to the next and back, as with exact amounts."""
    shares = smoothed_shares(rows, sums)
    logits = np.log(shares / (1 - shares))
    variances = 1 / ((rows + 1) * shares * (1 - shares))
    jumps = np.diff(logits) / np.sqrt(variances[1:] + variances[:-1])
    peaks = (jumps[1:] * jumps[:-1] < 0) & (np.minimum(abs(jumps[1:]), abs(jumps[:-1])) > _SURE)
    return bool(peaks.sum() >= _LEAST_PEAKS)


def of_buckets(rows: np.ndarray, sums: np.ndarray, columns: int) -> KeyBasis | None:
    """A slope and some soft steps, so that neighbouring buckets learn together.

    Each bucket has training `rows`, of which `sums` have a high label. This is the piecewise-linear
    encoding of Gorishniy et al., On Embeddings for Numerical Features in Tabular Deep Learning,
    NeurIPS 2022, with a bucket's place for its value. The more numeric `columns` there are, the
    less one bucket can learn alone.
    """
    count = len(rows)
    if count < _LEAST_BUCKETS or _is_rough(rows, sums):
        return None
    places = np.linspace(-1, 1, count)[:, None]
    steps = min(count // 2, _MOST_STEPS)
    middles = (2 * np.arange(steps) + 1) / steps - 1
    rises = np.clip((places - middles) * steps, -1, 1)
    weights = np.hstack([places, (rises - rises.mean(0)) * _STEP_WEIGHT / steps**0.5])
    own = min(_FEW_COLUMNS / columns, 1) ** 0.5
    size = weights.shape[1]
    terms = Ragged.of(np.tile(np.arange(size, dtype=np.int32), count), np.full(count, size))
    return KeyBasis(np.arange(count), terms, weights.astype(np.float32).ravel(), size, own)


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
        weights.append((len(fields) * np.diff(lists.offsets)[owners[-1]]) ** -0.5)
        size += int(shared.sum())
    owner = np.concatenate(owners)
    order = np.argsort(owner, kind="stable")
    lengths = np.bincount(owner, minlength=len(keys))
    lists = Ragged.of(np.concatenate(terms, dtype=np.int32)[order], lengths)
    return KeyBasis(keys, lists, np.concatenate(weights, dtype=np.float32)[order], size, 1)
