"""Counting the keys of a stream in bounded memory."""

import numpy as np

from leanrec.distributed.group import ProcessGroup
from leanrec.kernels.ids.tally import Tally


class Counts:
    """For each distinct key, the sums of `columns` numbers. The first is how often it occurs."""

    def __init__(self, columns: int = 1) -> None:
        self._tally = Tally()
        self._sums = np.zeros((columns, 0))

    def __len__(self) -> int:
        return len(self._tally)

    def add(self, keys: np.ndarray, *amounts: np.ndarray) -> None:
        codes = self._tally.add(keys)[0]
        if len(self) > (capacity := self._sums.shape[1]):
            self._sums = np.pad(self._sums, ((0, 0), (0, len(self) * 5 // 4 - capacity)))
        for sums, amount in zip(self._sums, amounts, strict=True):
            np.add.at(sums, codes, amount.astype(np.float64, copy=False))

    @property
    def keys(self) -> np.ndarray:
        return self._tally.keys()

    @property
    def sums(self) -> np.ndarray:
        """`[columns, keys]`"""
        return self._sums[:, : len(self)]

    def of(self, keys: np.ndarray) -> np.ndarray:
        """`[columns, len(keys)]`, with zeros for a key that has not been counted."""
        return np.pad(self.sums, ((0, 0), (0, 1)))[:, self._tally.find(keys)]

    def array(self) -> np.ndarray:
        """int64: the keys, and then each column of sums."""
        return np.vstack([self.keys, self.sums.astype(np.int64)])

    def keep(self, kept: np.ndarray) -> None:
        """Forget the keys outside the mask."""
        if not kept.all():
            keys = self.keys[kept]
            self._sums = self.sums[:, kept]
            self._tally = Tally()
            self._tally.add(keys)

    def trim(self, most: int, to: int | None = None) -> None:
        """If there are over `most` keys, forget the rarest until `to` or fewer are left.

        A key that comes back starts from nothing, so it is undercounted by less than the counts of
        those that were kept.
        """
        if len(self) > most:
            place = -1 - (most if to is None else to)
            self.keep(self.sums[0] > np.partition(self.sums[0], place)[place])

    def merge(self, world: ProcessGroup) -> None:
        """Become the sum of every rank's counts."""
        if world.size > 1:
            parts = world.gather((self.keys, self.sums))
            self.keep(np.zeros(len(self), bool))
            for keys, sums in parts:
                self.add(keys, *sums)
