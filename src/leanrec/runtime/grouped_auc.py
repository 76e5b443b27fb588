"""GAUC over any number of rows: the mean AUC within groups, weighted by their size."""

from itertools import pairwise

import numpy as np

from leanrec.io.spill import Spilled, SpillFile
from leanrec.kernels.ids.hashing import mixed
from leanrec.objectives import metrics

_PART_BITS = 10
_ROW = np.dtype([("label", "f4"), ("raw", "f4"), ("weight", "f8"), ("group", "i8")])


class GroupedAuc:
    """Past `EXACT_ROWS`, rows go to a spill file, in parts that each hold whole groups."""

    def __init__(self) -> None:
        self._spill_file = SpillFile()
        self._fresh = [np.empty(0, _ROW)]
        self._blocks: list[tuple[Spilled | np.ndarray, np.ndarray]] = []

    def add(
        self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        if sum(map(len, self._fresh)) >= metrics.EXACT_ROWS:
            self._spill()
        self._fresh.append(np.rec.fromarrays([labels, raw, weights, groups], _ROW))

    def _spill(self) -> None:
        rows = np.concatenate(self._fresh)
        self._fresh = [np.empty(0, _ROW)]
        parts = (mixed(rows["group"].copy()) >> np.uint64(64 - _PART_BITS)).astype(np.uint16)
        bounds = np.r_[0, np.bincount(parts, minlength=2**_PART_BITS).cumsum()]
        self._blocks.append((self._spill_file.put(rows[parts.argsort(kind="stable")]), bounds))

    def figure(self) -> float | None:
        """Once all the rows have been added. None if no group has both classes."""
        if self._blocks:
            self._spill()
        cuts = np.linspace(0, 2**_PART_BITS, len(self._blocks) + 1).astype(int).tolist()
        parts = (
            np.concatenate([rows[bounds[first] : bounds[last]] for rows, bounds in self._blocks])
            for first, last in pairwise(cuts)
        )
        won = weight = 0.0
        for rows in parts if self._blocks else [np.concatenate(self._fresh)]:
            if len(rows):
                aucs, sizes = metrics.group_aucs(*(rows[name] for name in _ROW.names or ()))
                won += aucs @ sizes
                weight += sizes.sum()
        return metrics.ratio(won, weight)
