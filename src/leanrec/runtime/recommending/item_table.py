"""Items' vectors at a byte a weight, and the one top-k that every ranking goes through."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.compiler.simd import LANES
from leanrec.kernels.forward import top_k
from leanrec.kernels.forward.items import load_items, round_queries, store_items
from leanrec.kernels.forward.top_k import Queries

_CHUNK = 4096 * LANES  # items that are held as floats at once
_SMALL = 500_000  # products, which one thread has done before another wakes
_FEW_QUERIES = 24


class Best(NamedTuple):
    """`[queries, k]`, best first. Where too few items are allowed, the item is -1."""

    items: np.ndarray
    scores: np.ndarray
    leads: np.ndarray
    """For each mark, the items that score less than it, less those that score more."""


def no_lists(count: int) -> Ragged:
    """`count` empty lists of items."""
    return Ragged(np.empty(0, np.int64), np.zeros(count + 1, np.int64))


class ItemTable:
    """`read` gives the float32 vectors of item numbers. Their rounding is part of the model."""

    def __init__(self, count: int, dim: int, read: Callable[[np.ndarray], np.ndarray]) -> None:
        self.count = count
        self.dim = dim
        tiles = -(-count // LANES)
        pairs = -(-dim // 2)
        self._tiles = top_k.Tiles(
            np.zeros((tiles, pairs, LANES, 2), np.int8), np.zeros(tiles * LANES, np.float32)
        )
        for first in range(0, count, _CHUNK):
            items = np.arange(first, min(first + _CHUNK, count))
            store_items(np.ascontiguousarray(read(items), np.float32), first, self._tiles)

    def vectors(self, items: np.ndarray) -> np.ndarray:
        """float32 `[len(items), dim]`"""
        out = np.empty((len(items), self.dim), np.float32)
        load_items(self._tiles, items.astype(np.int64), out)
        return out

    def padded(self, biases: np.ndarray) -> np.ndarray:
        """`[lines, items]`, as queries take it."""
        out = np.full((len(biases), len(self._tiles.scales)), -np.inf, np.float32)
        out[:, : self.count] = biases
        return out

    def queries(self, vectors: np.ndarray, lines: np.ndarray, biases: np.ndarray) -> Queries:
        """Each adds its line of the `padded` biases to its dot products."""
        codes = np.zeros((len(vectors), self.dim + self.dim % 2), np.int16)
        scales = np.empty(len(vectors), np.float32)
        round_queries(np.ascontiguousarray(vectors, np.float32), codes, scales)
        return Queries(codes.view(np.int32), scales, lines.astype(np.int64), biases)

    def query_vectors(self, queries: Queries) -> np.ndarray:
        """Their vectors, as they were rounded."""
        return queries.words.view(np.int16)[:, : self.dim] * queries.scales[:, None]

    def scores(self, queries: Queries, items: Ragged) -> np.ndarray:
        """Each query's score for each of its `items`."""
        return top_k.pair_scores(self._tiles, queries, items.items.astype(np.int64), items.offsets)

    def best(
        self,
        queries: Queries,
        k: int,
        seen: Ragged,
        allowed: np.ndarray | None = None,
        marks: Ragged | None = None,
    ) -> Best:
        """The `k` best of the items in the mask `allowed`, less each query's sorted `seen` ones."""
        count = len(queries.lines)
        k = min(k, self.count)
        small = count * self.count * max(self.dim, 8) < _SMALL
        parts = thread_count() if count < _FEW_QUERIES and not small else 1
        marks = marks or Ragged(np.empty(0, np.float32), seen.offsets)
        wanted = top_k.Wanted(
            np.empty(0, bool) if allowed is None else allowed,
            seen.items.astype(np.int64, copy=False),
            seen.offsets,
            *marks,
        )
        found = top_k.Found(
            np.full((parts, count, k), -np.inf, np.float32),
            np.full((parts, count, k), -1, np.int64),
            np.zeros((parts, len(marks.items)), np.int64),
        )
        top_k.select(self._tiles, queries, wanted, found, few=small)
        leads = found.leads.sum(0) - (len(self._tiles.scales) - self.count)
        if parts == 1:
            return Best(found.items[0], found.scores[0], leads)
        scores = np.concatenate(found.scores, 1)
        order = np.argsort(-scores, 1, kind="stable")[:, :k]
        lines = np.arange(count)[:, None]
        return Best(np.concatenate(found.items, 1)[lines, order], scores[lines, order], leads)
