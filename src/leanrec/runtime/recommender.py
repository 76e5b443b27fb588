"""Recommending with a model that was trained on events: raw IDs in, real item IDs out."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError, OptionError
from leanrec.features.catalogue import HISTORY, ITEM, USER
from leanrec.features.cells import Cells, in_column
from leanrec.features.examples import Ragged
from leanrec.features.schema import Column, Schema
from leanrec.io import frames
from leanrec.io.paths import is_data_name
from leanrec.io.sources import Source
from leanrec.options import FileOptions
from leanrec.results import Recommendation
from leanrec.runtime.ranking import Pairs, Ranker, by_user

_NO_EVENTS = (np.empty(0, np.int64), np.empty(0, np.int64))


def _check_k(k: int) -> None:
    if k < 1:
        raise OptionError(f"-k must be at least 1, not {k}.")


def _keys(column: Column, cells: pa.Array) -> np.ndarray:
    with in_column(column.name):
        return column.keys(cells)[0]


class Recommender:
    """What `Model` does with a catalogue."""

    def __init__(self, schema: Schema, ranker: Ranker) -> None:
        self._columns = schema.columns
        self._ranker = ranker
        self._catalogue = ranker.catalogue
        self._schema = schema

    def _keys(self, column: int, cells: pa.Array) -> np.ndarray:
        return _keys(self._columns[column], cells)

    def _events(self, rows: Any, dialect: FileOptions) -> Pairs:
        names = [self._columns[USER].name, self._columns[ITEM].name]
        source = Source(rows, names, dialect, None, self._schema.header, commas=())
        batches = source.filled_batches(names, names)
        columns = self._schema.written_as(dialect).columns
        parts = [[_keys(columns[at], cells[names[at]]) for at in (USER, ITEM)] for cells in batches]
        users, items = map(np.concatenate, zip(_NO_EVENTS, *parts, strict=True))
        return users, items

    def needed(self, source: Source) -> list[str]:
        """The columns to read for scoring: a history only if the rows bring their own."""
        names = [column.name for column in self._columns]
        return names if source.has("history") else names[:HISTORY]

    def complete(self, cells: Cells) -> Cells:
        """The rows with their users' stored histories, if the model needs and they lack them."""
        if self._catalogue.histories is None or "history" in cells:
            return cells
        keys, offsets = self._catalogue.history_of(
            self._keys(USER, cells[self._columns[USER].name])
        )
        return cells | {"history": pa.LargeListArray.from_arrays(offsets, keys)}

    def evaluate(self, rows: Any, exclude: Any, k: int, dialect: FileOptions) -> dict[str, Any]:
        """AUC, recall@k and NDCG@k of held-out events, among all items."""
        _check_k(k)
        events = self._events(rows, dialect)
        if not len(events[0]):
            raise DataError("There are no events to evaluate.")
        seen = _NO_EVENTS if exclude is None else self._events(exclude, dialect)
        return self._ranker.evaluate(events, seen, min(k, 10**7))

    def _are_events(self, exclude: list[Any]) -> bool:
        """Whether a list holds events or their paths, and not items."""
        if any(isinstance(one, Mapping | os.PathLike) for one in exclude):
            return True
        if not exclude or not all(isinstance(one, str) and is_data_name(one) for one in exclude):
            return False
        return bool((self._catalogue.places(self._keys(ITEM, frames.values(exclude))) < 0).all())

    def _seen(
        self, users: np.ndarray, exclude: Any, also: np.ndarray, dialect: FileOptions
    ) -> Ragged:
        """Each user's items among the events or in the list `exclude`, and `also`."""
        events = _NO_EVENTS
        # Only a list or a tuple can name files, so a set is safe for IDs from elsewhere.
        listed = isinstance(exclude, list | tuple) and self._are_events(list(exclude))
        if frames.is_collection(exclude) and not listed:
            also = np.concatenate([also, self._keys(ITEM, frames.values(exclude))])
        elif exclude is not None:
            events = self._events(exclude, dialect)
        everyone = np.repeat(users, len(also)), np.tile(also, len(users))
        return by_user((np.r_[events[0], everyone[0]], np.r_[events[1], everyone[1]]), users)

    def recommend(
        self,
        users: Any,
        k: int,
        candidates: Iterable[Any] | None,
        history: Iterable[Any] | None,
        exclude: Any,
        dialect: FileOptions,
    ) -> list[Recommendation]:
        """See `Model.recommend`."""
        _check_k(k)
        users = frames.as_list(users)
        keys = self._keys(USER, frames.values(users))
        past = _NO_EVENTS[0]
        histories = None
        if history is not None:
            if len(users) != 1:
                raise OptionError("A fresh history belongs to one user. Ask for one at a time.")
            past = self._keys(ITEM, frames.values(history))
            histories = Ragged.of(past, np.array([len(past)])).last(self._catalogue.history_length)
        ids = self._catalogue.ids
        items = self._catalogue.keys
        if candidates is not None:
            ids = frames.as_list(candidates)
            items, firsts = np.unique(self._keys(ITEM, frames.values(ids)), return_index=True)
            places = self._catalogue.places(items).tolist()
            listed = self._catalogue.ids
            ids = [
                listed[at] if at >= 0 else ids[first]
                for at, first in zip(places, firsts, strict=True)
            ]
        best = self._ranker.best(
            keys, items, k, self._seen(keys, exclude, past, dialect), histories
        )
        return [
            {"user": user, "rank": rank, "item": ids[place], "score": float(score)}
            for user, (places, scores) in zip(users, best, strict=True)
            for rank, (place, score) in enumerate(zip(places, scores, strict=True), 1)
        ]
