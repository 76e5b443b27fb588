"""Ranking items for users, with a model that was trained on events."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from leanrec.features.catalogue import Catalogue
from leanrec.features.examples import Examples, Ragged
from leanrec.progress import progress
from leanrec.runtime.engine import FileEngine

_PAIRS = 1 << 18  # scored at once, so that each item's look-up serves many users

Pairs = tuple[np.ndarray, np.ndarray]
"""Events, as their users' keys and their items' keys."""


def by_user(pairs: Pairs, users: np.ndarray) -> Ragged:
    """The distinct items of each of `users`."""
    distinct = np.unique(np.stack(pairs, 1), axis=0)
    firsts, ends = (np.searchsorted(distinct[:, 0], users, side) for side in ("left", "right"))
    return Ragged.of_slices(distinct[:, 1], firsts, ends)


@dataclass(frozen=True)
class Ranker:
    """Scores are raw outputs. A user of whom nothing is known gets the items' log popularity."""

    engine: FileEngine
    catalogue: Catalogue

    def scores(
        self, users: np.ndarray, items: np.ndarray, histories: Ragged | None = None
    ) -> Iterator[np.ndarray]:
        """Each user's scores for all of `items`. `histories` replace the stored ones."""
        known = self.catalogue.user_rows(users) > 0
        places = self.catalogue.places(items)
        listed = self.catalogue.popular_scores
        popular = np.append(listed, listed[-1] - 1)[places]  # an item that is not listed comes last
        size = _PAIRS
        if self.catalogue.histories is None:
            histories = None
        else:
            histories = histories or self.catalogue.history_of(users)
            size = _PAIRS // 32
            known |= np.diff(histories.offsets) > 0
        step = max(size // max(len(items), 1), 1)
        with progress("Ranking") as advance:
            for start in range(0, len(users), step):
                chunk = np.arange(start, min(start + step, len(users)))
                picks = np.repeat(chunk[known[chunk]], len(items))
                fields = [users[picks], np.resize(items, len(picks))]
                lists = [] if histories is None else [histories.take(picks)]
                examples = Examples.of(self.engine.model.schema.layout, [*fields, *lists])
                raw = self.engine.raw_of_keys(examples)
                rows = iter(raw.reshape(known[chunk].sum(), len(items)))
                yield from (next(rows) if known[user] else popular for user in chunk)
                advance(len(picks))

    def best(
        self, users: np.ndarray, items: np.ndarray, k: int, seen: Ragged, histories: Ragged | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The places in `items` of each user's `k` best that are not `seen`, and their scores."""
        for user, scores in enumerate(self.scores(users, items, histories)):
            allowed = np.flatnonzero(~np.isin(items, seen.at(user)))
            if len(allowed) > k:
                allowed = allowed[scores[allowed] >= np.partition(scores[allowed], -k)[-k]]
            places = allowed[np.argsort(-scores[allowed], kind="stable")[:k]]
            yield places, scores[places]

    def evaluate(self, events: Pairs, seen: Pairs, k: int) -> dict[str, Any]:
        """Means over users, of how their `events` rank among all the items not `seen`.

        An item that the catalogue does not list can never be recommended, and counts as a miss.
        """
        users = np.unique(events[0])
        catalogue = self.catalogue
        wanted = by_user(events, users)
        past = by_user(seen, users)
        gains = 1 / np.log2(np.arange(k) + 2)
        results = []
        for user, scores in enumerate(self.scores(users, catalogue.keys)):
            targets = catalogue.places(wanted.at(user))
            untouched = np.ones(len(scores) + 1, bool)
            untouched[targets] = untouched[catalogue.places(past.at(user))] = False
            others = np.sort(scores[untouched[:-1]])
            own = -np.sort(-scores[targets[targets >= 0]])
            below = (
                np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            ) / 2
            ranks = np.ceil(len(others) - below).astype(int) + np.arange(len(own))
            hits = ranks[ranks < k]
            auc = below.sum() / len(others) / len(targets) if len(others) else 1
            results.append(
                [auc, len(hits) / len(targets), gains[hits].sum() / gains[: len(targets)].sum()]
            )
        auc, recall, ndcg = np.mean(results, 0).tolist()
        return {
            "rows": len(events[0]),
            "users": len(users),
            "unknown_users": int(np.sum(catalogue.user_rows(users) == 0)),
            "auc": auc,
            f"recall@{k}": recall,
            f"ndcg@{k}": ndcg,
        }
