"""Shared vectors of which some of a table's rows are partly made, while it trains."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.dataset.bases import KeyBasis
from leanrec.features.examples import Ragged
from leanrec.kernels.train.basis import Basis
from leanrec.nn.rows import Rows
from leanrec.ops.bags import pool
from leanrec.storage.keyindex import KeyIndex

_SPREAD = 0.01
_RATE = 0.3  # of the table's, as many rows move each shared vector


class SharedVectors(nn.Module):
    """`lists` says what each row is made of, as `kernels.train.basis` takes it."""

    def __init__(self, index: KeyIndex, bases: Mapping[int, KeyBasis], width: int) -> None:
        super().__init__()
        self._starts = index.starts
        own, shifts = np.zeros((2, len(index.starts) - 1))
        places = []
        first_list = first_term = first_vector = 0
        sources = []
        for vocab, basis in bases.items():
            first, last = index.starts[vocab : vocab + 2]
            keys = np.full(last - first, len(basis.keys))  # the empty list that follows the last
            keys[index.find_in(vocab, basis.keys) - first] = np.arange(len(basis.keys))
            keys[0] = len(basis.keys)  # the unseen row
            bounds = first_term + np.append(basis.terms.offsets, len(basis.weights))
            every = np.arange(bounds[-1])
            places.append(Ragged.of_slices(every, bounds[keys], bounds[keys + 1]))
            sources.append(basis.terms.items + np.int32(first_vector))
            own[vocab] = basis.own
            shifts[vocab] = first_list - first
            first_list += len(keys)
            first_term += len(basis.weights)
            first_vector += basis.size
        terms, offsets = Ragged.join(places)
        self.lists = Basis(
            own.astype(np.float32),
            shifts.astype(np.int64),
            offsets,
            np.concatenate(sources)[terms],
            np.concatenate([basis.weights for basis in bases.values()])[terms],
        )
        self.vectors = Rows(first_vector, width, spread=_SPREAD, distinct=True, rate=_RATE)

    def own(self, rows: np.ndarray) -> np.ndarray:
        """The weight of the table's own row in each vector."""
        weights = self.lists.own[np.searchsorted(self._starts, rows, "right") - 1]
        return np.where(weights > 0, weights, np.float32(1))

    def forward(self, rows: Tensor, values: Tensor) -> Tensor:
        """`kernels.train.basis.add_basis`, for the table's `values` at `rows`."""
        lists = self.lists
        asked = rows.cpu().numpy()
        vocabs = np.searchsorted(self._starts, asked, "right") - 1
        has = lists.own[vocabs] > 0
        places = np.where(has, asked + lists.shifts[vocabs], 0)
        firsts = lists.offsets[places]
        ends = np.where(has, lists.offsets[places + 1], firsts)
        terms, offsets = Ragged.of_slices(np.arange(len(lists.sources)), firsts, ends)
        arrays = self.own(asked), lists.sources[terms], offsets, lists.weights[terms]
        own, *bags = (torch.from_numpy(array).to(values.device) for array in arrays)
        vectors = self.vectors(torch.arange(self.vectors.shape[0], device=values.device))
        return values * own[:, None] + pool(vectors, *bags)
