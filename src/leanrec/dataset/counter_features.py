"""Adding counter features to a dataset."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.counts import Counts
from leanrec.dataset.vocab.vocabulary import RARE, Vocabulary
from leanrec.features.counters import LEVELS, Counters, levels
from leanrec.features.examples import Examples
from leanrec.features.fields import combined_keys
from leanrec.kernels.ids.hashing import mixed
from leanrec.objectives import Binary
from leanrec.objectives.groups import smoothed_shares

_KEY_BYTES = 2.75  # a whole fingerprint and a level
_BESIDE_PRINT = 4.5  # bits: a key's place among the others, and its level
_LOOSE_BITS = (6, 10)  # the range of a fingerprint's false-match bits, when room is short
_LEAST_WORTH = 0.05  # of a counter's gain, for keys that would fill all the room
_LEAST_GAIN = 0.001  # nats of training loss, for a combination to be worth storing


def combined(dataset: Dataset, examples: Examples, columns: Sequence[str]) -> np.ndarray:
    """The key of each example's combination of the columns, or RARE if a part has no key."""
    fields = (dataset.schema.field_of(name) for name in columns)
    parts = [dataset.vocabulary.keys[examples.field(field)] for field in fields]
    rare = np.logical_or.reduce([part == RARE for part in parts])
    return np.where(rare, RARE, combined_keys(parts))


def count(dataset: Dataset, columns: Sequence[str], most: int, start: np.ndarray | None) -> Counts:
    """The rows and the high labels of the `most` most frequent combinations, on all ranks.

    `start` is what `Counts.array` gave for earlier rows.
    """
    counts = Counts(2)
    if start is not None and dataset.world.rank == 0:
        counts.add(start[0], *start[1:])
    for examples in dataset.train:
        keys = combined(dataset, examples, columns)
        counts.add(keys, np.ones(len(keys)), dataset.objective.high(examples.labels))
        counts.trim(most, most // 2)
    counts.merge(dataset.world)
    counts.keep(counts.keys != RARE)
    counts.trim(most)
    return counts


def _others(
    dataset: Dataset, examples: Examples, columns: Sequence[str], counts: Counts
) -> np.ndarray:
    """Each training example's level among the other rows, as a new row would find it."""
    rows, sums = counts.of(combined(dataset, examples, columns))
    others = sums - dataset.objective.high(examples.labels)
    return np.where(rows > 0, levels(rows - 1, others), 0)


def _gains(rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The nats that each level's examples save by not being taken for level 0's."""
    labels = sums / np.maximum(rows, 1)
    objective = Binary()
    raw = objective.raw_of(smoothed_shares(rows, sums))
    return rows * (objective.loss(labels, raw[:1]) - objective.loss(labels, raw)) - 1


def _most_telling(
    gains: np.ndarray, sizes: np.ndarray, wanted: np.ndarray, room: float
) -> np.ndarray:
    """A mask of the `wanted` levels that save most for their `sizes`, within `room` bits."""
    worth = gains / np.maximum(sizes, 1)
    wanted = wanted & (worth * room > _LEAST_WORTH * gains.clip(0).sum(1, keepdims=True))
    kept = np.zeros(worth.shape, bool)
    for at in np.argsort(-worth, None, kind="stable"):
        if wanted.flat[at] and sizes.flat[at] <= room:
            kept.flat[at] = True
            room -= sizes.flat[at]
    return kept


def _worth_storing(
    gains: np.ndarray, stored: np.ndarray, capacity: float
) -> tuple[np.ndarray, int | None]:
    """A mask of the `[counter, level]`s to keep within `capacity` bytes, and any `loose_bits`.

    A false match costs less than a key that is left out, so fingerprints are shortened first.
    """
    wanted = gains > _LEAST_GAIN * np.maximum(stored, 1)
    if stored[wanted].sum() * _KEY_BYTES <= capacity:
        return wanted, None
    kept = _most_telling(gains, stored * (_LOOSE_BITS[0] + _BESIDE_PRINT), wanted, 8 * capacity)
    spare = 8 * capacity / max(stored[kept].sum(), 1) - _BESIDE_PRINT
    return kept, int(np.clip(spare, *_LOOSE_BITS))


def with_counters(
    dataset: Dataset, counted: dict[tuple[str, ...], Counts], capacity: float = math.inf
) -> Dataset:
    """The dataset with a field for each counter. Their keys take about `capacity` bytes at most."""
    if not counted:
        return dataset
    seen = np.zeros((len(counted), 2, LEVELS))
    for examples in dataset.train:
        high = dataset.objective.high(examples.labels)
        for own, (columns, counts) in zip(seen, counted.items(), strict=True):
            found = _others(dataset, examples, columns, counts)
            own += np.bincount(found, None, LEVELS), np.bincount(found, high, LEVELS)
    seen = dataset.world.all_reduce(seen)
    whole = [levels(*counts.sums) for counts in counted.values()]
    gains = np.array([_gains(rows, sums) for rows, sums in seen])
    stored = np.array([np.bincount(level, None, LEVELS) for level in whole])
    kept, loose_bits = _worth_storing(gains, stored, capacity)
    masks = [own[level] for own, level in zip(kept, whole, strict=True)]
    counters = Counters.build(
        [counts.keys[mask] for counts, mask in zip(counted.values(), masks, strict=True)],
        [level[mask] for level, mask in zip(whole, masks, strict=True)],
        loose_bits,
    )
    schema = dataset.schema.changed(counters=tuple(counted))
    old = dataset.vocabulary
    starts = len(old.keys) + LEVELS * np.arange(len(counted) + 1)
    merged = np.where(kept, np.arange(LEVELS), 0)
    rows = [np.bincount(into, own, LEVELS) for into, own in zip(merged, seen[:, 0], strict=True)]

    def level_of(
        examples: Examples, training: bool, at: int, columns: tuple[str, ...]
    ) -> np.ndarray:
        if not training:
            return counters.of(at, combined(dataset, examples, columns))
        found = merged[at][_others(dataset, examples, columns, counted[columns])]
        if loose_bits:  # the network must learn how often a match is false
            strangers = counters.of(at, mixed(combined(dataset, examples, columns)).view(np.int64))
            return np.where(found > 0, found, strangers)
        return found

    def widened(examples: Examples, training: bool) -> Examples:
        found = [level_of(examples, training, *counter) for counter in enumerate(counted)]
        singles = np.hstack([examples.singles, np.int32(np.transpose(found) + starts[:-1])])
        return replace(examples, layout=schema.layout, singles=singles)

    return replace(
        dataset.mapped(functools.partial(widened, training=True)),
        schema=schema,
        vocabulary=Vocabulary(
            np.concatenate([old.keys, np.tile(np.arange(LEVELS), len(counted))]),
            np.concatenate([old.counts, *rows]),
            np.r_[old.starts, starts[1:]],
            [*old.hashed, *[False] * len(counted)],
        ),
        valid=widened(dataset.valid, training=False),
        counters=counters,
    )
