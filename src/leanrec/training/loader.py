"""A dataset in the terms of one embedder, as endless shuffled batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from leanrec.backbones import Network
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.vocabulary import RARE
from leanrec.distributed.sharding import ShardIndex
from leanrec.features.examples import Batch, Codes, Examples
from leanrec.host import paging
from leanrec.kernels.data.batches import shuffled
from leanrec.kernels.data.noise import hide, scatter
from leanrec.objectives import Objective

_ROUND_STEPS = 60
_UNSEEN_EXAMPLES = 200  # per epoch, for an unseen row to count as trained
_IDS_AT_ONCE = 2_000_000  # whose batches are laid out by one call
_SHUFFLES = 4  # rounds, the fewest whose order passes for a random one


class Loader:
    """Where too few IDs are rare to train the unseen row, a few others are made to read it.

    The order of the rows follows from `seed` alone, so batches can start at any step. `noise`
    picks the IDs to hide. `targets`, an array for each shard, stand in for the training labels.
    With `dropout`, that share of all the IDs is hidden.
    """

    most_rounds = 60

    def __init__(
        self,
        dataset: Dataset,
        network: Network,
        seed: Sequence[int],
        noise: np.random.Generator,
        targets: Sequence[np.ndarray] | None = None,
        dropout: float | None = None,
    ) -> None:
        self.dataset = dataset
        self.objective: Objective | None = dataset.objective
        self.world = dataset.world
        self.rows = dataset.rows
        self.ids_per_row = len(dataset.schema.layout.vocabs)
        self._seed = seed
        self._noise = noise
        self._targets = targets
        vocabulary = dataset.vocabulary
        vocabs = np.array(dataset.schema.layout.vocabs)
        index = network.index
        starts = vocabulary.starts
        keys = vocabulary.keys
        paging.release()
        self._ids = paging.stored(network.ids_of(vocabulary))
        self._codes = None
        self._rare = None
        if index:
            rows = vocabulary.rows(index) if network.keyed else self._ids
            unseen = index.unseen if isinstance(index, ShardIndex) else index.starts[:-1]
            own = rows != np.repeat(unseen, vocabulary.sizes)
        else:
            own = network.embedder.has_row(keys, starts)
        if network.keyed:  # codes are half the size of keys, and quicker to tell apart
            found = rows if index and own.any() else starts[:0]
            self._codes = Codes(starts, keys, found.astype(np.int32))
            unseen = starts[1:]
            firsts = starts[vocabs]
            if (rare := (keys[firsts] == RARE) & (vocabulary.counts[firsts] > 0)).any():
                self._rare = np.where(rare, firsts, -1)
        self._same = network.keyed or np.array_equal(self._ids, np.arange(len(self._ids)))
        pairs = zip(vocabulary.split(vocabulary.counts), vocabulary.split(own), strict=True)
        untrained = np.array(
            [has.any() and counts[~has].sum() < _UNSEEN_EXAMPLES for counts, has in pairs]
        )
        self._unseen = np.where(untrained, unseen, -1)[vocabs]
        share = np.clip(_UNSEEN_EXAMPLES / dataset.rows, 0.0005, 0.02)
        self._share = share if untrained.any() else 0
        if dropout:
            self._unseen = unseen[vocabs]
            self._share = dropout
        self._shards = max(dataset.world.gather(len(dataset.train.sizes)))
        self._train = dataset.train.map(self._translated)
        self.valid = self.to_score(dataset.valid)

    def to_score(self, examples: Examples) -> Examples:
        """Examples of the dataset, as the network scores them."""
        return examples.translate(self._ids)

    def valid_raw(self, network: Network) -> np.ndarray:
        """The raw outputs of the validation rows, of which each rank scores a part."""
        training = network.training
        raw = network.eval().raw(self.valid.slice(*self.world.share(len(self.valid))))
        network.train(training)
        return self.world.joined([raw])

    def predictions(self, network: Network) -> list[np.ndarray]:
        """The network's means for each shard of training rows. A missing label stays missing."""
        objective = self.dataset.objective
        found = []
        for part in self.world.in_step(map(self.to_score, self.dataset.train)):
            if part is None:  # other ranks may still need this one's rows
                network.raw(self.valid.slice(0, 0))
                continue
            means = objective.means(network.raw(part)).astype(np.float32)
            means[np.isnan(objective.targets(part.labels))] = np.nan
            found.append(means)
        return found

    def validate(self, network: Network) -> float:
        """The loss that the model will have once it is calibrated."""
        valid = self.valid
        objective = self.dataset.objective
        raw = self.valid_raw(network)
        if not np.isfinite(raw).all():
            return math.inf
        raw = objective.calibrated(valid.labels, raw, valid.weights)
        return objective.mean_loss(valid.labels, raw, valid.weights)

    def describe(self, *losses: float) -> tuple[str, list[float]]:
        rows = "training" if self.dataset.validates_in_sample else "validation"
        return f"{rows} {self.dataset.objective.loss_name}", list(losses)

    def epochs_per_round(self, steps_per_epoch: int) -> int:
        return -(-_ROUND_STEPS // steps_per_epoch)

    def _translated(self, examples: Examples) -> Examples:
        return examples if self._same else examples.translate(self._ids)

    def _noisy(self, batch: Batch) -> Batch:
        if not batch.size:  # every rank must take every step
            return self.valid.batch(np.arange(1))._replace(weights=np.zeros(1, np.float32))
        if self._rare is not None:  # IDs whose keys were not kept hash anywhere, as those would
            scatter(batch.ids, batch.starts, self._rare, self._noise.integers(2**62))
        if self._share and (count := self._noise.poisson(self._share * len(batch.ids))):
            places = self._noise.integers(len(batch.ids), size=count)
            hide(batch.ids, batch.starts, self._unseen, places)
        return batch._replace(codes=self._codes) if self._codes else batch

    def steps_per_epoch(self, size: int) -> int:
        """With `size` rows in a step, of all the ranks together."""
        return max(-(-self.dataset.rows // size), self._shards)

    def _shard(self, shard: int, random: np.random.Generator) -> Examples:
        if self._targets is not None:
            return replace(self._train.load(shard), labels=self._targets[shard])
        if self.dataset.catalogue:
            events = self.dataset.train.load(shard)
            return self._translated(self.dataset.with_new_negatives(events, random))
        return self._train.load(shard)

    def batches(self, size: int, steps: int, start: int = 0) -> Iterator[Batch]:
        """The batches from step `start` up to `steps`. A rank with fewer rows has smaller ones."""
        per_epoch = self.steps_per_epoch(size)
        count = len(self._train.sizes)
        for turn in itertools.count(start // per_epoch):
            seed = [*self._seed, self.dataset.world.rank, turn]
            for place, shard in enumerate(np.random.default_rng(seed).permutation(count).tolist()):
                first, last = (
                    per_epoch * (turn * count + at) // count for at in (place, place + 1)
                )
                if max(first, start) >= steps:
                    return
                if last > start:
                    random = np.random.default_rng([*seed, shard + 1])
                    wanted = range(max(start, first) - first, min(steps, last) - first)
                    yield from self._shuffled(
                        self._shard(shard, random), random, last - first, wanted
                    )

    def _shuffled(
        self, examples: Examples, random: np.random.Generator, steps: int, wanted: range
    ) -> Iterator[Batch]:
        """The `wanted` ones of `steps` batches that hold each of the examples once."""
        keys = random.bit_generator.random_raw(_SHUFFLES)
        rows = len(examples)
        ids = examples.singles.size + sum(len(ragged.items) for ragged in examples.lists)
        together = max(_IDS_AT_ONCE * steps // max(ids, 1), 1)
        for first in wanted[::together]:
            ends = -(-rows * np.arange(first, min(first + together, wanted.stop) + 1) // steps)
            picks = shuffled(rows, keys, ends[0], ends[-1])
            yield from map(self._noisy, examples.batches_of(picks, ends - ends[0]))
