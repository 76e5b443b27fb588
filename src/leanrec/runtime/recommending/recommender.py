"""Recommending with a model that was trained on events: raw IDs in, real item IDs out."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError, OptionError
from leanrec.features.catalogue import HISTORY, ITEM, USER
from leanrec.features.cells import Cells, in_column
from leanrec.features.examples import Ragged
from leanrec.features.ids import tidy
from leanrec.features.schema import Schema
from leanrec.io import frames
from leanrec.io.paths import is_data_name
from leanrec.io.sources import Source
from leanrec.kernels.ids.hashing import MISSING
from leanrec.options import FileOptions
from leanrec.results import Recommendation, SimilarItem
from leanrec.runtime.recommending.events import Events, read_events
from leanrec.runtime.recommending.filters import Where, matching
from leanrec.runtime.recommending.item_table import no_lists
from leanrec.runtime.recommending.pair_ranker import PairRanker
from leanrec.runtime.recommending.ranking import Askers, Popular, Ranker, Trial, best_lists, measure
from leanrec.runtime.recommending.retriever import Retriever

COLUMNS = ("user", "rank", "item", "score")
"""Of a recommendation."""

_NO_USERS = "This model was trained with --no-users, so it needs each user's items: "


class Request(NamedTuple):
    """The arguments of `Model.recommend`."""

    users: Any = None
    k: int = 10
    candidates: Any = None
    history: Any = None
    events: Any = None
    exclude: Any = None
    where: Where | None = None
    dialect: FileOptions | None = None


class _Lists(NamedTuple):
    """Recommendations side by side. `askers` are places among all that asked."""

    askers: np.ndarray
    ranks: np.ndarray
    items: np.ndarray
    scores: np.ndarray


def _checked(k: int) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise OptionError(f"-k must be a whole number of at least 1, not {k!r}.")
    return int(k)


def _listed(lists: Ragged) -> Ragged:
    return lists.where(lists.items >= 0)


def _as_column(values: list[Any]) -> pa.Array:
    if all(type(one) is int and abs(one) < 2**63 for one in values):
        return pa.array(values, pa.int64())
    return pa.array([None if one is None else str(one) for one in values], pa.large_string())


class Recommender:
    """What `Model` does with a catalogue."""

    def __init__(self, schema: Schema, ranker: Retriever | PairRanker) -> None:
        self._schema = schema
        self.ranker = ranker
        self.catalogue = ranker.catalogue

    def _keys(self, column: int, cells: pa.Array) -> np.ndarray:
        with in_column(self._schema.names[column]):
            return self._schema.columns[column].keys(cells)[0]

    def _numbers(self, items: Any) -> np.ndarray:
        """Each item's number, or -1."""
        return self.catalogue.places(self._keys(ITEM, frames.values(items)))

    def _events(self, rows: Any, dialect: FileOptions | None, ordered: bool = False) -> Events:
        return read_events(rows, self._schema, self.catalogue, dialect or FileOptions(), ordered)

    def needed(self, source: Source) -> list[str]:
        """The columns to read for scoring: a history only if the rows bring their own."""
        names = self._schema.names
        if not source.has("history"):
            if not self.ranker.has_users:
                raise DataError(_NO_USERS + "give the rows a list column called 'history'.")
            return names[:HISTORY]
        optional = isinstance(self.ranker, Retriever) and not source.has(names[USER])
        return names[ITEM:] if optional else names

    def complete(self, cells: Cells) -> Cells:
        """The rows with all that the model reads: their users' stored histories, or blanks."""
        names = self._schema.names
        if self.catalogue.histories is None or "history" in cells:
            return dict.fromkeys(names, pa.nulls(len(cells[names[ITEM]]))) | cells
        keys, offsets = self.catalogue.history_of(self._keys(USER, cells[names[USER]]))
        return cells | {"history": pa.LargeListArray.from_arrays(offsets, keys)}

    def _ids_of(self, events: Events) -> list[Any]:
        """The users' IDs. Where all of training's were integers, so are those that can be."""
        texts = tidy(events.ids).to_pylist()
        if not self._schema.columns[USER].whole:
            return texts
        pairs = zip(events.users.tolist(), texts, strict=True)
        return [key if str(key) == text.removesuffix(".0") else text for key, text in pairs]

    def askers(self, request: Request) -> tuple[list[Any], Askers]:
        """The ID of each who asks, which for a session is None, and what is known of them."""
        if request.history is not None and request.events is not None:
            raise OptionError("Give either --history or --events, and not both.")
        if request.users is None and request.history is None and request.events is None:
            raise OptionError("Say whom the items are for, with --user, --history or --events.")
        ids: list[Any] = [None]
        keys = np.array([MISSING])
        if request.users is not None:
            ids = frames.as_list(request.users)
            keys = self._keys(USER, frames.values(ids))
        if request.events is not None:
            events = self._events(request.events, request.dialect, self.ranker.ordered)
            if request.users is None:
                return self._ids_of(events), Askers(events.users, _listed(events.items))
            return ids, Askers(keys, _listed(events.of_users(keys)))
        if request.history is not None:
            if len(ids) != 1:
                raise OptionError("A fresh history belongs to one user. Ask for one at a time.")
            past = self._numbers(request.history)
            return ids, Askers(keys, _listed(Ragged(past, np.array([0, len(past)]))))
        if not self.ranker.has_users:
            raise OptionError(_NO_USERS + "give --history or --events.")
        return ids, Askers(keys)

    def _are_items(self, exclude: Any) -> bool:
        """Whether it holds items, and not events or their paths."""
        if not isinstance(exclude, list | tuple):  # so a set is safe for IDs from elsewhere
            return frames.is_collection(exclude)
        if any(isinstance(one, Mapping | os.PathLike) for one in exclude):
            return False
        if not exclude or not all(isinstance(one, str) and is_data_name(one) for one in exclude):
            return True
        return bool((self._numbers(exclude) >= 0).any())

    def _taken(self, askers: Askers) -> Ragged:
        """The items that each asker's history rules out."""
        if askers.histories is None or self.catalogue.repeats:
            return no_lists(len(askers.users))
        return askers.histories.sorted(distinct=True)

    def _allowed(self, request: Request, left_out: Any) -> np.ndarray | None:
        """The items that anyone may be given. The flag after the last is for unlisted ones."""
        if request.candidates is None and not request.where and left_out is None:
            return None
        allowed = np.full(len(self.catalogue.ids) + 1, request.candidates is None)
        if request.candidates is not None:
            allowed[self._numbers(request.candidates)] = True
        if left_out is not None:
            allowed[self._numbers(left_out)] = False
        return allowed[:-1] & matching(self.catalogue, request.where or {})

    def _lists(self, request: Request, askers: Askers) -> Iterator[_Lists]:
        seen = self._taken(askers)
        exclude = request.exclude
        if exclude is not None and not self._are_items(exclude):
            events = self._events(exclude, request.dialect)
            seen = seen.union(_listed(events.of_users(askers.users)))
            exclude = None
        allowed = self._allowed(request, exclude)
        for first, best in best_lists(self.ranker, askers, _checked(request.k), seen, allowed):
            given = best.items >= 0
            owners, places = np.nonzero(given)
            yield _Lists(first + owners, places + 1, best.items[given], best.scores[given])

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.array(self.catalogue.ids, object)

    def recommend(self, request: Request) -> list[Recommendation]:
        """See `Model.recommend`."""
        ids, askers = self.askers(request)
        users = np.fromiter(ids, object, len(ids))
        rows: list[Recommendation] = []
        for lists in self._lists(request, askers):
            columns = users[lists.askers], lists.ranks, self._ids[lists.items], lists.scores
            rows += [
                {"user": user, "rank": rank, "item": item, "score": score}
                for user, rank, item, score in zip(*(c.tolist() for c in columns), strict=True)
            ]
        return rows

    def batches(self, request: Request) -> Iterator[pa.RecordBatch]:
        """See `Model.recommend_batches`."""
        ids, askers = self.askers(request)
        users = _as_column(ids)
        items = _as_column(self.catalogue.ids)
        for lists in self._lists(request, askers):
            scores = lists.scores.astype(np.float64)
            columns = [users.take(lists.askers), lists.ranks, items.take(lists.items), scores]
            yield pa.record_batch(columns, list(COLUMNS))

    def known_items(self, items: Any) -> np.ndarray:
        """The numbers of items that must all be listed."""
        numbers = self._numbers(items)
        if (numbers < 0).any():
            unknown = frames.as_list(items)[int(numbers.argmin())]
            raise DataError(f"The model has no item {unknown!r}.")
        return numbers

    def embeddings(self, column: str, ids: Any) -> np.ndarray:
        """A retriever's query vectors or item vectors. An item that is not listed gets zeros."""
        if column == self._schema.names[USER]:
            return self.ranker.query_vectors(self.askers(Request(ids))[1])
        numbers = self._numbers(ids)
        return self.ranker.item_vectors(np.maximum(numbers, 0)) * (numbers >= 0)[:, None]

    @cached_property
    def _no_biases(self) -> np.ndarray:
        return self.ranker.directions.padded(np.zeros((1, len(self.catalogue.ids))))

    def similar(self, item: Any, request: Request) -> list[SimilarItem]:
        """See `Model.similar`."""
        number = self.known_items(item)
        if len(number) != 1:
            raise OptionError("Ask for the items that are like one item at a time.")
        table = self.ranker.directions
        queries = table.queries(table.vectors(number), np.zeros(1), self._no_biases)
        itself = Ragged(number, np.array([0, 1]))
        best = table.best(queries, _checked(request.k), itself, self._allowed(request, None))
        found = zip(best.items[0].tolist(), best.scores[0].tolist(), strict=True)
        return [
            {"rank": rank, "item": self.catalogue.ids[place], "score": score}
            for rank, (place, score) in enumerate(found, 1)
            if place >= 0
        ]

    def evaluate(self, rows: Any, request: Request) -> dict[str, Any]:
        """How held-out events rank among all the items, for the model and for the popular items."""
        k = _checked(request.k)
        later = self._events(rows, request.dialect)
        if not later.rows:
            raise DataError("There are no events to evaluate.")
        wanted = later.items.sorted(distinct=True)
        askers = Askers(later.users)
        if request.events is not None:
            earlier = self._events(request.events, request.dialect, self.ranker.ordered)
            askers = Askers(later.users, _listed(earlier.of_users(later.users)))
        elif not self.ranker.has_users:
            raise OptionError(_NO_USERS + "give their earlier ones as --events.")
        seen = self._taken(askers)
        if request.exclude is not None:
            excluded = self._events(request.exclude, request.dialect).of_users(later.users)
            seen = seen.union(_listed(excluded).without(wanted))
        trial = Trial(askers, wanted, seen)

        def figures(ranker: Ranker) -> dict[str, float]:
            found = measure(ranker, trial, k, with_auc=True)
            return {
                "auc": float(found.auc.mean()),
                f"recall@{k}": float(found.recall.mean()),
                f"ndcg@{k}": float(found.ndcg.mean()),
                "coverage": found.coverage,
            }

        return {
            "rows": later.rows,
            "users": len(later.users),
            "unknown_users": int(np.sum(~self.ranker.knows(askers))),
            **figures(self.ranker),
            "popular": figures(Popular(self.catalogue)),
        }
