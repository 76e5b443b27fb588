"""Which counters and which dropped columns are worth a fit, judged without one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leanrec.dataset.counter_features import combined
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.counts import Counts
from leanrec.features.counters import LEVELS, levels
from leanrec.features.schema import Schema

_ROWS = 1_000_000
_PAIRED_COLUMNS = 5
_CONTEXT_COLUMNS = 16
_MOST_COUNTERS = 3
_LEAST_GAIN = 0.01  # of the loss
_MANY_IDS = 200
_RUNS = 6
_NO_USE = 0.5  # nats, over all the validation rows


class Useless(NamedTuple):
    """Columns to drop, and how much lower choosing them makes the validation loss look."""

    columns: tuple[str, ...] = ()
    flattery: float = 0


class Proposals:
    """It looks at one shard of rank 0, and gives every rank the same answers."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        examples = dataset.train.load(0)
        self._rows = examples.take(np.arange(0, len(examples), len(examples) // _ROWS + 1))
        schema = dataset.schema
        names = [column.name for column in schema.columns if column.role != "list"]
        self._codes = {name: np.asarray(self._rows.field(schema.field_of(name))) for name in names}
        self._sizes = {name: np.count_nonzero(np.bincount(self._codes[name])) for name in names}
        self._ranked = sorted(names, key=lambda name: -self._sizes[name])

    def _follows(self, name: str, leader: str) -> bool:
        """Whether the leader's value gives the other column's, as a user gives their age."""
        codes = self._codes[name]
        leaders = self._codes[leader]
        usual = np.zeros(leaders.max(initial=0) + 1, codes.dtype)
        usual[leaders] = codes
        repeats = len(codes) - self._sizes[leader]
        return bool(
            repeats > len(codes) / 2 and np.count_nonzero(usual[leaders] != codes) < repeats / 100
        )

    def redundant(self, kept: Sequence[str]) -> tuple[str, ...]:
        """The columns of many IDs that say nothing that a larger one does not, `kept` aside."""
        roles = {column.name: column.role for column in self._dataset.schema.columns}
        large = [
            n for n in self._ranked if self._sizes[n] > _MANY_IDS and roles[n] == "categorical"
        ]
        found = (
            name
            for at, name in enumerate(large)
            if name not in kept and any(self._follows(name, leader) for leader in large[:at][:8])
        )
        return self._dataset.world.broadcast(tuple(found))

    def useless(self, schema: Schema, rises: np.ndarray, kept: Sequence[str]) -> Useless:
        """The columns without which the validation loss would be no higher, `kept` aside.

        `rises` is as `Fit.ablations` gives it. Some of many weak columns always look useless by
        chance. How much that flatters shows when they are chosen on half of the rows, and tried on
        the other. Neighbouring rows are often alike, so a half is a few long runs.
        """
        names = [name for name in schema.names if name not in kept]
        fields = [[field.columns == (name,) for field in schema.fields] for name in names]
        by_column = np.reshape(fields, (len(names), len(rises)))
        in_first = np.arange(rises.shape[1]) * _RUNS // rises.shape[1] % 2 == 0
        halves = by_column @ np.column_stack([rises @ in_first, rises @ ~in_first])
        whole = halves.sum(1)
        chosen = tuple(name for name, rise in zip(names, whole, strict=True) if rise < _NO_USE)
        flattery = np.sum(halves[:, ::-1][halves < _NO_USE / 2]) - whole[whole < _NO_USE].sum()
        found = Useless(chosen, max(float(flattery), 0) / rises.shape[1])
        return self._dataset.world.broadcast(
            found if len(chosen) < len(schema.names) else Useless()
        )

    def _combinations(self) -> list[tuple[str, ...]]:
        """Pairs of the largest columns and, for each of the top two, its whole context."""
        order = list(self._codes).index
        ranked = self._ranked
        pairs = itertools.combinations(ranked[:_PAIRED_COLUMNS], 2)
        found = [list(pair) for pair in pairs if not self._follows(pair[1], pair[0])]
        if len(ranked) <= _CONTEXT_COLUMNS:
            for leader in ranked[:2]:
                found.append([n for n in ranked if n != leader and not self._follows(n, leader)])
        return list(dict.fromkeys(tuple(sorted(one, key=order)) for one in found if len(one) > 1))

    def _levels(self, columns: tuple[str, ...]) -> np.ndarray:
        counts = Counts(2)
        keys = combined(self._dataset, self._rows, columns)
        counts.add(keys, np.ones(len(keys)), self._dataset.objective.high(self._rows.labels))
        rows, sums = counts.of(combined(self._dataset, self._dataset.valid, columns))
        return levels(rows, sums)

    def counters(self, raw: np.ndarray) -> tuple[tuple[str, ...], ...]:
        """The counters whose levels explain the most of what the validation rows' `raw` misses.

        Each is judged by what one Newton step for each of its levels would save on the first label.
        """
        valid = self._dataset.valid
        whole = self._dataset.objective
        raw = whole.calibrated(valid.labels, raw, valid.weights)
        objective, rows, labels, raw, weights = next(whole.known(valid.labels, raw, valid.weights))
        if objective.outputs > 1:
            return ()
        weights = np.ones(len(labels)) if weights is None else weights
        found = {columns: self._levels(columns)[rows] for columns in self._combinations()}
        chosen = list[tuple[str, ...]]()
        least = _LEAST_GAIN * (weights @ objective.loss(labels, raw)) + LEVELS / 2
        while found and len(chosen) < _MOST_COUNTERS:
            grads = weights * objective.grad(labels, raw)
            hessians = weights * objective.hessian(raw)
            steps = {}
            gains = {}
            for columns, level in found.items():
                grad = np.bincount(level, grads, LEVELS)
                steps[columns] = -grad / (np.bincount(level, hessians, LEVELS) + 5)
                gains[columns] = -grad @ steps[columns] / 2
            best = max(gains, key=gains.__getitem__)
            if gains[best] < least:
                break
            chosen.append(best)
            raw = raw + steps[best].clip(-2, 2)[found.pop(best)]
        return self._dataset.world.broadcast(tuple(chosen))
