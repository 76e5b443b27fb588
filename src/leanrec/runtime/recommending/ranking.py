"""Ranking all the items for many users, and measuring the lists. Any `Ranker` can be asked."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from leanrec.features.catalogue import Catalogue
from leanrec.features.examples import Ragged
from leanrec.kernels.forward.top_k import Queries, leads_among
from leanrec.progress import progress
from leanrec.runtime.recommending.item_table import Best, ItemTable

_MOST_FOUND = 2_000_000  # items in one block of lists


class Askers(NamedTuple):
    """Who is asking: each one's key, and any history, as item numbers from the oldest on."""

    users: np.ndarray
    histories: Ragged | None = None

    def slice(self, first: int, last: int) -> "Askers":
        return Askers(self.users[first:last], self.histories and self.histories.slice(first, last))


class Ranker(Protocol):
    """A model of events, as scores that `table` can search."""

    catalogue: Catalogue
    table: ItemTable
    block: int
    """How many askers to take at once."""

    def knows(self, askers: Askers) -> np.ndarray:
        """A mask of those who get a ranking of their own, and not the popular items."""
        ...

    def queries(self, askers: Askers, allowed: np.ndarray | None = None) -> Queries:
        """Their queries. The scores of items outside the mask `allowed` may be left out."""
        ...


class Popular(Ranker):
    """The same ranking for everyone."""

    block = 8192

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.table = ItemTable(len(catalogue.ids), 0, lambda items: np.empty((len(items), 0), "f4"))
        self._biases = self.table.padded(catalogue.popular_scores[None])

    def knows(self, askers: Askers) -> np.ndarray:
        return np.zeros(len(askers.users), bool)

    def queries(self, askers: Askers, allowed: np.ndarray | None = None) -> Queries:
        count = len(askers.users)
        return self.table.queries(np.empty((count, 0), np.float32), np.zeros(count), self._biases)


def _blocks(ranker: Ranker, count: int, k: int, shown: bool) -> Iterator[tuple[int, int]]:
    step = max(min(ranker.block, _MOST_FOUND // min(k, ranker.table.count)), 1)
    blocks = [(first, min(first + step, count)) for first in range(0, count, step)]
    if not shown or len(blocks) < 2:
        yield from blocks
        return
    with progress("Ranking", count, "users") as advance:
        for first, last in blocks:
            yield first, last
            advance(last - first)


def best_lists(
    ranker: Ranker, askers: Askers, k: int, seen: Ragged, allowed: np.ndarray | None
) -> Iterator[tuple[int, Best]]:
    """Blocks of the askers' lists, each with its first asker. `seen` holds sorted sets."""
    for first, last in _blocks(ranker, len(askers.users), k, shown=True):
        queries = ranker.queries(askers.slice(first, last), allowed)
        yield first, ranker.table.best(queries, k, seen.slice(first, last), allowed)


class Trial(NamedTuple):
    """Askers, and for each the sorted sets of items that are `wanted` and that are left out.

    A wanted item with a negative number is not in the catalogue, and counts as a miss.
    """

    askers: Askers
    wanted: Ragged
    seen: Ragged

    def first(self, count: int) -> "Trial":
        """The same for up to this many of the askers."""
        count = min(count, len(self.askers.users))
        return Trial(*(part.slice(0, count) for part in self))  # type: ignore[arg-type]


class Measured(NamedTuple):
    """A figure for each asker, and the share of the catalogue that is in any of their lists."""

    recall: np.ndarray
    ndcg: np.ndarray
    auc: np.ndarray
    coverage: float


def _hits(lists: np.ndarray, listed: Ragged, items: int) -> np.ndarray:
    wanted = np.append(listed.owners() * items + listed.items, np.iinfo(np.int64).max)
    given = np.arange(len(lists))[:, None] * items + lists
    return (wanted[np.searchsorted(wanted, given)] == given) & (lists >= 0)


def _areas(
    table: ItemTable, queries: Queries, marks: Ragged, leads: np.ndarray, own: Ragged
) -> np.ndarray:
    """For each asker, the sum over the marks of the share of the other items that score less."""
    leads = leads - leads_among(*marks, table.scores(queries, own), own.offsets)
    owners = marks.owners()
    others = (table.count - np.diff(own.offsets))[owners]
    shares = np.where(others > 0, (others + leads) / (2 * np.maximum(others, 1)), 1)
    return np.bincount(owners, shares, len(own.offsets) - 1)


def measure(ranker: Ranker, trial: Trial, k: int, with_auc: bool = False) -> Measured:
    """How the wanted items rank among all those that are not left out."""
    table = ranker.table
    counts = np.diff(trial.wanted.offsets)
    listed = trial.wanted.where(trial.wanted.items >= 0)
    gains = 1 / np.log2(np.arange(min(k, max(table.count, counts.max(initial=0)))) + 2)
    hits, gained, areas = np.zeros((3, len(counts)))
    shown = np.zeros(table.count + 1, bool)
    for first, last in _blocks(ranker, len(counts), k, shown=with_auc):
        queries = ranker.queries(trial.askers.slice(first, last))
        wanted = listed.slice(first, last)
        seen = trial.seen.slice(first, last)
        marks = Ragged(table.scores(queries, wanted), wanted.offsets) if with_auc else None
        best = table.best(queries, k, seen, None, marks)
        found = _hits(best.items, wanted, table.count)
        hits[first:last] = found.sum(1)
        gained[first:last] = (found * gains[: found.shape[1]]).sum(1)
        shown[best.items] = True
        if marks:
            areas[first:last] = _areas(table, queries, marks, best.leads, wanted.union(seen))
    ideal = np.cumsum(gains)[np.minimum(counts, len(gains)) - 1]
    return Measured(hits / counts, gained / ideal, areas / counts, float(shown[:-1].mean()))
