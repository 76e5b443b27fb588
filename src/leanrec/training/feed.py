"""A corpus in the terms of one embedder, as endless shuffled batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from leanrec.data.corpus import Corpus
from leanrec.data.examples import Batch
from leanrec.nn import Embedder

_UNSEEN_EXAMPLES = 200  # per pass, for an unseen row to count as trained


class Feed:
    """Where too few IDs are rare to train the unseen row, a few others are made to read it.

    `targets` stand in for the training labels, and may be probabilities.
    """

    def __init__(
        self, corpus: Corpus, embedder: Embedder, targets: np.ndarray, random: np.random.Generator
    ) -> None:
        dictionary, index = corpus.dictionary, embedder.index
        rows, owners = dictionary.rows(index), np.array(corpus.schema.layout.owners)
        if embedder.layer.keyed:
            ids, unseen = dictionary.keys, random.integers(2**62, size=len(index.starts))
        else:
            ids, unseen = rows.astype(np.int32), index.starts
        rare = np.bincount(rows, dictionary.counts, index.rows)[index.starts[:-1]]
        untrained = (rare < _UNSEEN_EXAMPLES) & (np.diff(index.starts) > 1)
        self._unseen, self._untrained, self._random = unseen[owners], untrained[owners], random
        self._share = np.clip(_UNSEEN_EXAMPLES / len(corpus.train), 0.0005, 0.02)
        self.train = replace(corpus.train.translate(ids), labels=targets)
        self.valid = corpus.valid.translate(ids)

    def _hide_some(self, batch: Batch) -> Batch:
        if count := self._random.poisson(self._share * len(batch.ids)):
            places = self._random.integers(len(batch.ids), size=count)
            fields = np.searchsorted(batch.starts, places, side="right") - 1
            chosen = self._untrained[fields]
            batch.ids[places[chosen]] = self._unseen[fields[chosen]]
        return batch

    def steps_per_pass(self, size: int) -> int:
        return -(-len(self.train) // size)

    def batches(self, size: int, steps: int) -> Iterator[Batch]:
        """`steps` training batches, in as many passes as that takes."""
        while steps > 0:
            batches = zip(range(steps), self.train.batches(size, self._random), strict=False)
            yield from (self._hide_some(batch) for _, batch in batches)
            steps -= self.steps_per_pass(size)
