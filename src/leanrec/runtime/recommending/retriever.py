"""The retriever at work: a history becomes a query, and an item's score is their dot product."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from leanrec.features.catalogue import USER, Catalogue
from leanrec.features.examples import Ragged
from leanrec.features.schema import Inputs
from leanrec.kernels.forward.items import encode
from leanrec.kernels.forward.top_k import Queries
from leanrec.kernels.forward.views import Sequences, pool_views
from leanrec.kernels.ids.hashing import MISSING
from leanrec.modelfile.contents import ModelFile, StoredEmbedder
from leanrec.modelfile.encoder import Encoder
from leanrec.modelfile.layers import has_kernels, kernel_layers
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.recommending.item_table import ItemTable
from leanrec.runtime.recommending.ranking import Askers, Ranker
from leanrec.runtime.rows import KeyVectors, packed_means, unit_vectors

ItemRows = Callable[[np.ndarray], np.ndarray]
"""From item numbers to float32 rows: a vector of any length, and then a bias."""

_OWN, _POPULAR = range(2)  # the lines of the biases
_FEW_EVENTS = 2000
_FEW_QUERIES = 256


class Retriever(Ranker):
    """`users` holds a query for each known user. It serves those who bring no history."""

    block = 4096

    def __init__(
        self, catalogue: Catalogue, encoder: Encoder, rows: ItemRows, users: StoredEmbedder | None
    ) -> None:
        self.catalogue = catalogue
        self.encoder = encoder
        self.ordered = encoder.ordered
        self.has_users = users is not None
        self._users = users
        popular = catalogue.popular_scores
        biases = np.stack([np.float32(encoder.popularity_weight) * popular, popular])

        def vectors(items: np.ndarray) -> np.ndarray:
            found = rows(items)
            biases[_OWN, items] += found[:, -1]
            return unit_vectors(found, encoder.dim)

        self.table = self.directions = ItemTable(len(popular), encoder.dim, vectors)
        self._biases = self.table.padded(biases)
        self._layers = kernel_layers(encoder.weights)

    def _as_read(self, histories: Ragged) -> Ragged:
        if self.ordered:
            return histories.last(self.catalogue.history_length)
        return histories.sorted(distinct=not self.catalogue.repeats)

    def encode(self, histories: Ragged) -> np.ndarray:
        """The query of each history."""
        encoder = self.encoder
        items, bounds = self._as_read(histories)
        count = len(bounds) - 1
        if len(items) < self.table.count:
            used = items
            items = np.arange(len(items))
        else:
            used = np.arange(self.table.count)
        sequences = Sequences(items.astype(np.int32), bounds, np.arange(count + 1), bounds[1:])
        views = np.empty((count, len(encoder.decays), encoder.dim), np.float32)
        scales = np.empty(views.shape[:2], np.float32)
        pooling = sequences, encoder.decays, views, scales
        pool_views(self.table.vectors(used), *pooling, few=len(items) < _FEW_EVENTS)
        values = views.reshape(count, len(encoder.decays) * encoder.dim)
        queries = np.empty((count, encoder.dim), np.float32)
        encode(self._layers, encoder.scale, values, queries, few=count < _FEW_QUERIES)
        return queries

    def _user_rows(self, users: np.ndarray) -> np.ndarray:
        return self._users.index.find_in(0, users) if self._users else np.zeros(len(users), int)

    def knows(self, askers: Askers) -> np.ndarray:
        known = self._user_rows(askers.users) > 0
        return known | (np.diff(askers.histories.offsets) > 0) if askers.histories else known

    def queries(self, askers: Askers, allowed: np.ndarray | None = None) -> Queries:
        count = len(askers.users)
        vectors = np.zeros((count, self.encoder.dim), np.float32)
        known = np.zeros(count, bool)
        if askers.histories:
            known = np.diff(askers.histories.offsets) > 0
            vectors = self.encode(askers.histories) * known[:, None]
        if self._users and not known.all():
            rows = self._user_rows(askers.users)
            stored = (rows > 0) & ~known
            vectors[stored] = self._users.tables["table"].read(rows[stored], alone=count < 100)
            known |= stored
        return self.table.queries(vectors, np.where(known, _OWN, _POPULAR), self._biases)

    def item_vectors(self, items: np.ndarray) -> np.ndarray:
        """Each item's vector, its bias, and its score for someone of whom nothing is known."""
        return np.c_[self.table.vectors(items), self._biases[:, items].T]

    def query_vectors(self, askers: Askers) -> np.ndarray:
        """Their dot products with `item_vectors` are the scores."""
        queries = self.queries(askers)
        return np.c_[self.table.query_vectors(queries), np.eye(2, dtype=np.float32)[queries.lines]]


def table_rows(model: ModelFile) -> ItemRows | None:
    """The items' rows, if kernels can make them, which needs no PyTorch."""
    if not has_kernels(model):
        return None
    of_keys = KeyVectors(model)

    def rows(items: np.ndarray) -> np.ndarray:
        side = None
        if model.side and model.catalogue and model.catalogue.features:
            side = packed_means(model.side, model.catalogue.features.take(items))
        return of_keys(items, np.array([0, len(items)]), side)

    return rows


class RetrieverEngine(FileEngine):
    """Scores rows of a user or a history, and an item. An item that is not listed comes last."""

    def __init__(self, model: ModelFile, rows: ItemRows, name: Literal["kernel", "torch"]) -> None:
        super().__init__(model)
        assert model.catalogue and model.encoder
        self.name = name
        self.retriever = Retriever(model.catalogue, model.encoder, rows, model.users)

    def keyless_fields(self) -> list[int]:
        return [] if self.model.users else [USER]

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        retriever = self.retriever
        catalogue = retriever.catalogue
        users, keys, (past, offsets) = (inputs[name] for name in self.model.schema.names)
        items = catalogue.places(keys)
        history = catalogue.places(past)
        askers = Askers(users, Ragged(history, offsets).where(history >= 0))
        if unseen is not None:
            found = retriever.knows(askers), items >= 0, history >= 0
            for field, (own, known) in enumerate(zip((users, keys, past), found, strict=True)):
                unseen[:, field] += np.sum(~known & (own != MISSING)), np.sum(own != MISSING)
        each = Ragged(np.maximum(items, 0), np.arange(len(items) + 1))
        scores = retriever.table.scores(retriever.queries(askers), each)
        return np.where(items >= 0, scores, np.float32(unlisted_score(self.model)))


def unlisted_score(model: ModelFile) -> float:
    """That of the least popular item, for a query that points away from it."""
    assert model.catalogue and model.encoder
    return float(model.catalogue.popular_scores.min()) - model.encoder.scale
