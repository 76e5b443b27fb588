"""How far rows have moved from those that a model was trained on.

A file keeps each column's shares of a few bins. Numbers fall in ranges of their buckets, times by
the hour of the day, and IDs by a hash.
"""

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.features.schema import Column, Inputs, Schema
from leanrec.kernels.ids.hashing import MISSING, mixed
from leanrec.modelfile.profile import BINS, Profile

_SALTS = 32
_COMMONEST = 500  # IDs, for which a salt is chosen
_LEAST_KEPT = 0.02  # of a field's IDs, for a new one to be told from a pruned one


def _bins(column: Column, keys: np.ndarray, salt: int) -> np.ndarray:
    if column.role in ("categorical", "list"):
        bins = (mixed(keys ^ (int(salt) << 56)) % np.uint64(BINS - 1)).astype(np.int64)
    else:
        count = 24 if column.role == "time" else len(column.edges) + 1
        bins = keys.clip(0, count - 1) * (BINS - 1) // count
    return np.where(keys == MISSING, BINS - 1, bins)


def binned(column: Column, keys: np.ndarray, counts: np.ndarray | None, salt: int) -> np.ndarray:
    """The counts in each bin. A time's `keys` are its hours."""
    return np.bincount(_bins(column, keys, salt), counts, BINS)


def best_salt(column: Column, keys: np.ndarray, counts: np.ndarray) -> int:
    """The one that keeps the commonest IDs most apart."""
    if column.role not in ("categorical", "list") or not len(keys):
        return 0
    top = np.argpartition(-counts, min(_COMMONEST, len(counts) - 1))[:_COMMONEST]
    spreads = [np.sqrt(binned(column, keys[top], counts[top], one)).sum() for one in range(_SALTS)]
    return int(np.argmax(spreads))


def new_shares(unseen: np.ndarray, pruned: np.ndarray | float) -> np.ndarray:
    """Each field's share of IDs that training never saw, or NaN where the model cannot tell.

    A new ID has no row, and nor has one that the budget pruned. So the share of those in training
    is taken off. `unseen` counts the IDs that have no row, and all IDs.
    """
    rowless = unseen[0] / np.maximum(unseen[1], 1)
    kept = np.where(1 - pruned >= _LEAST_KEPT, 1 - pruned, np.nan)
    return np.maximum(rowless - pruned, 0) / kept


class Shift:
    """Counts batches of inputs, and then says how far each column has moved."""

    def __init__(self, schema: Schema, profile: Profile) -> None:
        self._schema = schema
        self._profile = profile
        self._counts = np.zeros(profile.shares.shape)

    def add(self, inputs: Inputs) -> None:
        own = zip(self._schema.columns, self._profile.salts, self._counts, strict=True)
        for column, salt, counts in own:
            keys = inputs[column.name]
            if isinstance(keys, Ragged):
                keys = keys.items
            elif column.role != "categorical":
                keys = column.buckets(keys)[column.role == "time"]
            counts += binned(column, keys, None, salt)

    def by_column(self, unseen: dict[str, float]) -> dict[str, float]:
        """The least share of its values that would have to change to be as in training."""
        shares = self._counts / np.maximum(self._counts.sum(1, keepdims=True), 1)
        moved = np.abs(shares - self._profile.shares).sum(1) / 2
        pairs = zip(self._schema.names, moved.tolist(), strict=True)
        return {name: max(share, unseen.get(name, 0)) for name, share in pairs}
