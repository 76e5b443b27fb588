"""Ranking with a backbone that scores one user and one item at a time, such as `fm` or `din`."""

from functools import cached_property

import numpy as np

from leanrec.errors import OptionError
from leanrec.features.catalogue import ITEM, USER, Catalogue
from leanrec.features.examples import Examples, Ragged
from leanrec.kernels.forward.top_k import Queries
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.recommending.item_table import ItemTable
from leanrec.runtime.recommending.ranking import Askers, Popular, Ranker
from leanrec.runtime.rows import list_means, unit_vectors
from leanrec.storage.weights import unpack_weights

_PAIRS = 1 << 18  # scored at once, so that each item's look-up serves many users


class PairRanker(Ranker):
    """The network runs on every pair, and its raw outputs are the queries' biases."""

    has_users = True

    def __init__(self, engine: FileEngine, catalogue: Catalogue) -> None:
        self._engine = engine
        self._recipe = engine.model.recipe
        self.catalogue = catalogue
        self.table = Popular(catalogue).table
        self.ordered = catalogue.histories is not None
        self.block = max(_PAIRS // (32 if self.ordered else 1) // len(catalogue.ids), 1)

    def _histories(self, askers: Askers) -> Ragged | None:
        """As keys. A fresh history replaces the stored one."""
        catalogue = self.catalogue
        if catalogue.histories is None:
            return None
        if askers.histories is None:
            return catalogue.history_of(askers.users)
        items, offsets = askers.histories.last(catalogue.history_length)
        return Ragged(catalogue.keys[items], offsets)

    def knows(self, askers: Askers) -> np.ndarray:
        known = self.catalogue.user_rows(askers.users) > 0
        histories = self._histories(askers)
        return known if histories is None else known | (np.diff(histories.offsets) > 0)

    def _raw(self, askers: Askers, picks: np.ndarray, items: np.ndarray) -> np.ndarray:
        """`[len(picks), len(items)]`"""
        histories = self._histories(askers)
        owners = np.repeat(picks, len(items))
        fields = [askers.users[owners], np.resize(self.catalogue.keys[items], len(owners))]
        lists = [] if histories is None else [histories.take(owners)]
        examples = Examples.of(self._engine.model.schema.layout, [*fields, *lists])
        return self._engine.raw_of_keys(examples).reshape(len(picks), len(items))

    def queries(self, askers: Askers, allowed: np.ndarray | None = None) -> Queries:
        count = len(askers.users)
        items = np.arange(self.table.count) if allowed is None else np.flatnonzero(allowed)
        known = np.flatnonzero(self.knows(askers))
        scores = np.tile(self.catalogue.popular_scores, (count, 1))
        scores[known[:, None], items] = self._raw(askers, known, items)
        nothing = np.empty((count, 0), np.float32)
        return self.table.queries(nothing, np.arange(count), self.table.padded(scores))

    def _rows(self, keys: np.ndarray, vocab: int) -> np.ndarray:
        return self._engine.embed(keys, np.where(np.arange(3) > vocab, len(keys), 0))

    @cached_property
    def directions(self) -> ItemTable:
        """The items' vectors at unit length."""
        dim = self._recipe.dim
        if not dim:
            raise OptionError(f"--model {self._recipe.model} has no vectors to compare items by.")

        def read(items: np.ndarray) -> np.ndarray:
            return unit_vectors(self._rows(self.catalogue.keys[items], ITEM), dim)

        return ItemTable(self.table.count, dim, read)

    def _check_linear(self) -> None:
        if self._recipe.model not in ("lr", "fm", "gmf"):
            raise OptionError(
                f"The scores of --model {self._recipe.model} are no dot products, so no vectors "
                "rank as it does. Train with --model retriever, fm or gmf."
            )

    def item_vectors(self, items: np.ndarray) -> np.ndarray:
        """Each item's row, its score for an unknown user, and a 1."""
        self._check_linear()
        rows = self._rows(self.catalogue.keys[items], ITEM)
        return np.c_[rows, self.catalogue.popular_scores[items], np.ones(len(items), np.float32)]

    def query_vectors(self, askers: Askers) -> np.ndarray:
        """Their dot products with `item_vectors` are the scores."""
        first = self.item_vectors(np.zeros(1, np.int64))[0]
        dim = self._recipe.dim
        dense = self._engine.model.dense
        _, scale, *axes = unpack_weights(dense, dense.get("shapes", [[1], [1], [dim]]))
        rows = self._rows(askers.users, USER)
        if (histories := self._histories(askers)) is not None:
            places = np.arange(len(histories.items))
            rows += list_means(self._rows(histories.items, ITEM), Ragged(places, histories.offsets))
        rows[:, :dim] *= axes[0] if axes else 1
        rows[:, dim:] = 1  # the item's linear weight
        vectors = np.pad(rows * scale, ((0, 0), (0, 2)))
        everyone = np.arange(len(rows))
        vectors[:, -1] = self._raw(askers, everyone, np.zeros(1, np.int64))[:, 0] - vectors @ first
        vectors[~self.knows(askers)] = np.arange(len(first)) == len(first) - 2
        return vectors
