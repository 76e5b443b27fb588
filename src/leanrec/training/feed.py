"""A corpus in the terms of one embedder, as endless shuffled batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from leanrec.backbones import Network
from leanrec.data.corpus import Corpus
from leanrec.data.examples import Batch
from leanrec.kernels.batches import translate
from leanrec.nn import Embedder

_UNSEEN_EXAMPLES = 200  # per pass, for an unseen row to count as trained


class Feed:
    """Where too few IDs are rare to train the unseen row, a few others are made to read it.

    `targets` stand in for the training labels, and may be probabilities.
    """

    def __init__(
        self,
        corpus: Corpus,
        network: Network,
        targets: np.ndarray | None,
        random: np.random.Generator,
    ) -> None:
        dictionary, embedder, self._random = corpus.dictionary, network.embedder, random
        starts, owners = dictionary.starts, np.array(corpus.schema.layout.owners)
        if isinstance(embedder, Embedder) and not network.keyed:
            rows, unseen = dictionary.rows(embedder.index), embedder.index.starts
            self._ids, own = rows.astype(np.int32), rows != np.repeat(unseen[:-1], np.diff(starts))
        else:
            self._ids, unseen = dictionary.keys, random.integers(2**62, size=len(starts))
            own = embedder.has_row(dictionary.keys, starts)
        pairs = zip(dictionary.split(dictionary.counts), dictionary.split(own), strict=True)
        untrained = np.array(
            [has.any() and counts[~has].sum() < _UNSEEN_EXAMPLES for counts, has in pairs]
        )
        self._unseen, self._untrained = unseen[owners], untrained[owners]
        self._share = untrained.any() * np.clip(_UNSEEN_EXAMPLES / len(corpus.train), 0.0005, 0.02)
        self.train, self.valid = (
            corpus.train.translate(self._ids),
            corpus.valid.translate(self._ids),
        )
        self._redraw = corpus.redraw if targets is None else None
        if targets is not None:
            self.train = replace(self.train, labels=targets)

    def _hide_some(self, batch: Batch) -> Batch:
        if self._share and (count := self._random.poisson(self._share * len(batch.ids))):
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
            train = self.train
            if self._redraw:
                train = replace(
                    train, singles=translate(self._ids, self._redraw(self._random).singles)
                )
            batches = zip(range(steps), train.batches(size, self._random), strict=False)
            yield from (self._hide_some(batch) for _, batch in batches)
            steps -= self.steps_per_pass(size)
