"""What a method may ask of a fit between two of its stages."""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from leanrec.dataset.vocab.sharding import is_owned
from leanrec.host import paging
from leanrec.nn import Embedder, Ids
from leanrec.progress import progress
from leanrec.training import probing
from leanrec.training.loader import Loader

if TYPE_CHECKING:
    from leanrec.training.fit import Fit
    from leanrec.training.staged import StagedFit

_MEASURED_ROWS = 2_500_000  # as many as a fine-tuning can use


class StagedHooks:
    """The part of `TrainerHooks` that is the same for every fit. That protocol has the details."""

    def __init__(self, fit: "StagedFit") -> None:
        # In a cycle, a fit that has lost would keep its table until a full garbage collection.
        self._staged: StagedFit = weakref.proxy(fit)

    @property
    def loss(self) -> float:
        return self._staged.loss

    def counted(self, title: str, steps: int) -> Iterator[int]:
        with progress(title, steps, "steps") as advance:
            for step in range(steps):
                yield step
                advance(1)

    def remember(self, weights: dict[str, Tensor]) -> None:
        if self._staged.prior:
            later = {name: value.detach().cpu().clone() for name, value in weights.items()}
            self._staged.prior = replace(self._staged.prior, later=later)

    def recall(self) -> dict[str, Tensor]:
        earlier = self._staged.run.earlier
        return earlier.later if earlier else {}


class FitHooks(StagedHooks):
    """For a fit to labelled rows."""

    def __init__(self, fit: "Fit") -> None:
        super().__init__(fit)
        self._fit: Fit = weakref.proxy(fit)
        self._dataset = fit.dataset
        self.world = fit.dataset.world

    @property
    def total_loss(self) -> float:
        return self._fit.loss * self._fit.known_rows

    def validate(self) -> float:
        network = self._fit.network.to(self._fit.run.device)
        return Loader(self._dataset.sample(0), network, [0], self._fit.random).validate(network)

    def restart(self) -> None:
        self._fit.network.head = copy.deepcopy(self._fit.initial_head)

    def _sample(self) -> Loader:
        dataset = self._dataset.sample(_MEASURED_ROWS)
        seed = [*self._fit.seed, 1]
        return Loader(dataset, self._fit.network.eval(), seed, self._fit.random)

    def use_soft_labels(self) -> None:
        loader = self._sample()
        self._fit.soft_labels = loader.dataset, loader.predictions(self._fit.network)

    @property
    def measured_share(self) -> float:
        return self._dataset.sample(_MEASURED_ROWS).rows / self._dataset.rows

    def held_out_grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        return probing.held_out_grads(self._fit.network, embedder, self._dataset, self._fit.random)

    def own_counts(self) -> np.ndarray | None:
        if self._fit.known_rows == self._dataset.rows:
            return None
        counts = np.zeros(len(self._dataset.vocabulary.keys))
        for examples in self._dataset.train:
            examples.count_ids(counts)
        counts = self._dataset.summed(counts)
        sharded = self._dataset.sharded
        return counts[is_owned(self._dataset.vocabulary, self.world)] if sharded else counts

    def grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        loader = self._sample()
        objective = self._dataset.objective
        size = int(np.clip(loader.dataset.rows // 200, 16, 4096))
        rank = self.world.rank  # a row's owner adds up the ranks' gradients, so their signs differ
        random = np.random.default_rng([*self._fit.seed, 4, rank]) if rank else self._fit.random
        with progress("Measuring", len(loader.dataset.train)) as advance:
            paging.release()  # the batches will read all of the table
            for batch in loader.batches(size, loader.steps_per_epoch(size)):
                embedder.tap = []
                raw = self._fit.network(batch)
                ((ids, vectors),) = embedder.tap
                embedder.tap = None
                # With a random sign for each example, the cross terms of a row's gradient cancel.
                signs = random.choice(np.array([-1, 1], np.float32), raw.shape)
                signs[np.isnan(objective.targets(batch.labels))] = 0
                if batch.weights is not None:
                    signs *= objective.shaped(np.sqrt(batch.weights)[:, None])
                push = objective.spread_torch(raw.detach(), torch.from_numpy(signs).to(raw.device))
                yield ids, torch.autograd.grad(raw, vectors, push)[0]
                advance(batch.size)
