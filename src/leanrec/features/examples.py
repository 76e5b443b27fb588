"""Encoded rows, and the batches that a network takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np

from leanrec.kernels.data.batches import (
    count_ids,
    side_by_side,
    take_columns,
    take_lists,
    take_rows,
    translate,
)


@dataclass(frozen=True)
class Layout:
    """A model's fields, ordered so that those that share a vocabulary are neighbours."""

    vocabs: tuple[int, ...]
    """Each field's vocabulary."""
    is_list: tuple[bool, ...]
    numbers: int = 0
    """How many continuous features come beside the fields."""

    @property
    def vocabularies(self) -> int:
        return self.vocabs[-1] + 1

    @cached_property
    def singles(self) -> np.ndarray:
        """The fields that hold one ID."""
        return np.flatnonzero(~np.array(self.is_list))

    @cached_property
    def lists(self) -> np.ndarray:
        """The fields that hold a list."""
        return np.flatnonzero(self.is_list)

    @cached_property
    def first_fields(self) -> np.ndarray:
        """Each vocabulary's first field, and the number of fields."""
        return np.searchsorted(self.vocabs, np.arange(self.vocabularies + 1))

    @property
    def histories(self) -> list[tuple[int, int]]:
        """Each list field that shares its vocabulary with a single-ID target, and that target."""
        pairs = [(int(field), self.vocabs.index(self.vocabs[field])) for field in self.lists]
        return [(history, target) for history, target in pairs if not self.is_list[target]]


class Ragged(NamedTuple):
    """Lists end to end: list `b` is `items[offsets[b]:offsets[b + 1]]`."""

    items: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, items: np.ndarray, lengths: np.ndarray) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(items, offsets)

    @classmethod
    def of_slices(cls, items: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> Self:
        """The lists `items[first:end]`."""
        lengths = ends - firsts
        places = np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return cls.of(items[places], lengths)

    def at(self, one: int) -> np.ndarray:
        """The items of one list."""
        return self.items[self.offsets[one] : self.offsets[one + 1]]

    def padded(self, padding: int) -> np.ndarray:
        """`[lists, longest]`, with at least one column."""
        lengths = np.diff(self.offsets)
        out = np.full((len(lengths), lengths.max(initial=1)), padding)
        out[np.arange(out.shape[1]) < lengths[:, None]] = self.items
        return out

    def owners(self) -> np.ndarray:
        """The list that each item is in."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def where(self, kept: np.ndarray) -> Self:
        """The same lists with only the items in the mask `kept`."""
        if kept.all():
            return self
        return type(self)(self.items[kept], np.r_[0, np.cumsum(kept)][self.offsets])

    def _pairs(self) -> np.ndarray:
        """One number for each list and item, in their order. The items must fit 32 bits."""
        return (self.owners() << 32) + (self.items.astype(np.int64) + 2**31)

    def _of_pairs(self, pairs: np.ndarray, distinct: bool) -> Self:
        pairs.sort()
        if distinct and len(pairs):
            pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
        offsets = np.asarray(np.searchsorted(pairs, np.arange(len(self.offsets)) << 32))
        return type(self)((pairs & (2**32 - 1)) - 2**31, offsets)

    def sorted(self, distinct: bool) -> Self:
        """Each list in rising order."""
        return self._of_pairs(self._pairs(), distinct)

    def union(self, other: "Ragged") -> Self:
        """Each list and that of `other`, as one sorted set."""
        return self._of_pairs(np.concatenate([self._pairs(), other._pairs()]), distinct=True)

    def without(self, other: "Ragged") -> Self:
        """Each list without the items in that of `other`."""
        return self.where(~np.isin(self._pairs(), other._pairs()))

    def take(self, picks: np.ndarray) -> Self:
        """The picked lists."""
        return type(self)(*take_lists(self.items, self.offsets, picks))

    def slice(self, first: int, last: int) -> "Ragged":
        """Consecutive lists."""
        offsets = self.offsets[first : last + 1]
        return Ragged(self.items[offsets[0] : offsets[-1]], offsets - offsets[0])

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> Self:
        """The parts' lists end to end."""
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls.of(np.concatenate([part.items for part in parts]), lengths)

    def last(self, limit: int) -> Self:
        """Each list cut to its last `limit` items."""
        lengths = np.diff(self.offsets)
        if lengths.max(initial=0) <= limit:
            return self
        to_end = np.repeat(self.offsets[1:], lengths) - np.arange(len(self.items))
        return self.of(self.items[to_end <= limit], np.minimum(lengths, limit))


class Codes(NamedTuple):
    """What a vocabulary's codes stand for. One outside its vocabulary's range is a new ID."""

    starts: np.ndarray
    keys: np.ndarray
    rows: np.ndarray
    """Each code's row in the network's embedder. Empty if it has none, or finds them itself."""


class Batch(NamedTuple):
    """Some examples, field after field. Field `f` has `ids[starts[f]:starts[f + 1]]`."""

    size: int
    ids: np.ndarray
    starts: np.ndarray
    offsets: list[np.ndarray]
    """Where each example's items start, for each list field."""
    labels: np.ndarray
    weights: np.ndarray | None
    numbers: np.ndarray | None
    codes: Codes | None = None
    """Given if `ids` are codes, and not keys or rows."""


@dataclass(frozen=True)
class Examples:
    """Rows as IDs. int64 IDs are keys; int32 IDs number the rows of a dictionary or a table."""

    layout: Layout
    singles: np.ndarray
    """`[rows, single-ID fields]`"""
    lists: list[Ragged]
    labels: np.ndarray
    """As `objectives` has them. Zeros, for rows that are only to be scored."""
    weights: np.ndarray | None = None
    numbers: np.ndarray | None = None
    """float32 `[rows, continuous features]`"""
    groups: np.ndarray | None = None
    """For validation by GAUC: a key for each row."""

    @classmethod
    def of(
        cls,
        layout: Layout,
        fields: Sequence[np.ndarray | Ragged],
        numbers: Sequence[np.ndarray] = (),
    ) -> Self:
        """Examples from one array, or one ragged array, per field."""
        lists = [field for field in fields if isinstance(field, Ragged)]
        singles = [field for field in fields if not isinstance(field, Ragged)]
        if singles:
            matrix = side_by_side(singles)
        else:
            matrix = np.empty((len(lists[0].offsets) - 1, 0), lists[0].items.dtype)
        continuous = np.stack(numbers, 1, dtype=np.float32) if numbers else None
        return cls(layout, matrix, lists, np.zeros(len(matrix), np.float32), None, continuous)

    def __len__(self) -> int:
        return len(self.singles)

    def field(self, field: int) -> np.ndarray | Ragged:
        """The IDs of one field."""
        if self.layout.is_list[field]:
            return self.lists[int(np.searchsorted(self.layout.lists, field))]
        return self.singles[:, np.searchsorted(self.layout.singles, field)]

    def _arrays(self) -> dict[str, np.ndarray]:
        """Those that have an entry for each row."""
        names = ("singles", "labels", "weights", "numbers", "groups")
        named = {name: getattr(self, name) for name in names}
        return {name: values for name, values in named.items() if values is not None}

    def changed(self, rows: Callable[[Any], Any], lists: Callable[[Ragged], Ragged]) -> Self:
        """The examples with `rows` applied to each array, and `lists` to each list field."""
        arrays = {name: rows(values) for name, values in self._arrays().items()}
        return replace(self, lists=list(map(lists, self.lists)), **arrays)

    def take(self, picks: np.ndarray) -> Self:
        """The picked examples."""
        return self.changed(partial(take_rows, picks=picks), lambda lists: lists.take(picks))

    def slice(self, first: int, last: int) -> Self:
        """Consecutive examples, in memory."""
        return self.changed(
            lambda values: values[first:last], lambda lists: lists.slice(first, last)
        )

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        """The parts' examples end to end."""
        if len(parts := [part for part in parts if len(part)] or parts[:1]) == 1:
            return parts[0]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0]._arrays()
        }
        lists = map(Ragged.join, zip(*(part.lists for part in parts), strict=True))
        return replace(parts[0], lists=list(lists), **arrays)

    def translate(self, table: np.ndarray) -> Self:
        """The same examples with `table[id]` for each ID."""
        lists = [Ragged(translate(table, ragged.items), ragged.offsets) for ragged in self.lists]
        return replace(self, singles=translate(table, self.singles), lists=lists)

    def count_ids(self, counts: np.ndarray) -> None:
        """Add to `counts` how often each code occurs."""
        for codes in (self.singles.ravel(), *(ragged.items for ragged in self.lists)):
            count_ids(codes, counts)

    def batch(self, picks: np.ndarray) -> Batch:
        """The picked examples, laid out for a network."""
        return next(self.batches_of(picks, np.array([0, len(picks)])))

    def batches_of(self, picks: np.ndarray, bounds: np.ndarray) -> Iterator[Batch]:
        """A batch of each `picks[bounds[b]:bounds[b + 1]]`, which is quicker than one at a time."""
        layout = self.layout
        ranges = list(starmap(slice, pairwise(bounds.tolist())))
        lists = [[ragged.take(picks[own]) for ragged in self.lists] for own in ranges]
        sizes = np.zeros((len(ranges), len(layout.vocabs) + 1), np.int64)
        sizes[:, 1:] = (bounds[1:] - bounds[:-1])[:, None]
        if self.lists:
            sizes[:, layout.lists + 1] = [[len(one.items) for one in own] for own in lists]
        places = sizes.cumsum().reshape(sizes.shape)
        starts = sizes.cumsum(1)
        every = np.empty(places[-1, -1], self.singles.dtype)
        columns = places.take(layout.singles, 1)
        labels = np.empty((len(picks), *self.labels.shape[1:]), self.labels.dtype)
        width = math.prod(labels.shape[1:])
        given, picked = (one.reshape(len(one), width) for one in (self.labels, labels))
        take_columns(self.singles, given, picks, bounds, columns, every, picked)
        for at, own in enumerate(ranges):
            ids = every[places[at, 0] : places[at, -1]]
            for field, ragged in zip(layout.lists, lists[at], strict=True):
                ids[starts[at, field] : starts[at, field + 1]] = ragged.items
            weights = None if self.weights is None else self.weights[picks[own]]
            numbers = None if self.numbers is None else self.numbers[picks[own]]
            offsets = [ragged.offsets for ragged in lists[at]]
            yield Batch(
                own.stop - own.start, ids, starts[at], offsets, labels[own], weights, numbers
            )

    def batches(self, size: int) -> Iterator[Batch]:
        """One pass over the examples, in order."""
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))))
