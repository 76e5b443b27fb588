"""One fit of one recipe to users' sequences."""

import copy
import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leanrec.backbones.retriever import AS_A_SET, DECAYS, ItemTower, RetrieverNetwork, ViewEncoder
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.nn import Embedder, Ids, Method, Rows, Site, Stage
from leanrec.nn.method import parse_method
from leanrec.nn.rows import INITIAL_SPREAD
from leanrec.nn.side import Side
from leanrec.ops.softmax import SequenceBatch
from leanrec.progress import progress
from leanrec.training.checkpoint.keys import stage_key
from leanrec.training.hooks import StagedHooks
from leanrec.training.probing import tapped
from leanrec.training.recipe import Recipe
from leanrec.training.retrieval.sampler import Sampler, neighbourhoods
from leanrec.training.retrieval.smoothing import smoothed
from leanrec.training.staged import Part, Run, StagedFit
from leanrec.training.warm_start import Prior

SIDE = "side"
"""Under this name, a prior's `head` has the side features' vectors."""
FEW_EPOCHS = 4
"""A fit of sets that is no longer than this owes much to its first vectors."""

_MEASURED_EVENTS = 2_500_000
_REMEMBERED_EPOCHS = 3  # of squared gradients, which set how far old rows move in a warm start
_SETTLING_RATE = 0.2  # of the fit's, for sets' held-out parts, which are no newer than the rest
_FADE = 0.8  # of those, from one warm start to the next


def decays_of(dataset: SequenceDataset) -> np.ndarray:
    return DECAYS if dataset.ordered else AS_A_SET


def item_site(dataset: SequenceDataset, recipe: Recipe, budget: int | None) -> tuple[Method, Site]:
    """The method of the item table, and what it is to embed."""
    method = parse_method(recipe.embedding)
    histories = [dataset.sequences] if method.history else []
    side_dim = recipe.width if dataset.log.tags.feature_count else 0
    site = Site(dataset.vocabulary, recipe.width, recipe.min_count, budget, histories, side_dim)
    return method, replace(site, unit=recipe.dim)


class RetrieverFit(StagedFit):
    """With `run.earlier` it goes on from that, and dwells on the events that it has not learned."""

    network: RetrieverNetwork

    def __init__(
        self, dataset: SequenceDataset, recipe: Recipe, budget: int | None, run: Run, rounds: int
    ) -> None:
        super().__init__(recipe, None if budget is None else [budget], run, dataset.world)
        self.dataset = dataset
        self.rounds = rounds
        """The most validations in a whole fit."""
        method, site = item_site(dataset, recipe, budget)
        site = replace(site, earlier=len(run.earlier.vectors) if run.earlier else 0)
        decays = decays_of(dataset)
        catalogue = dataset.catalogue
        with self._seeded():
            embedder = method.build(site)
            self.initial_head = ViewEncoder(len(decays), recipe.dim, recipe.hidden)
            side = Side(catalogue, recipe.width, self.random) if catalogue.features else None
        self._parts = [Part(method, site, embedder)]
        self._known: Tensor | float = 0
        trained = int(np.count_nonzero(dataset.vocabulary.counts))
        tower = ItemTower(embedder, side, catalogue)
        self.network = RetrieverNetwork(tower, copy.deepcopy(self.initial_head), decays, trained)

    def _hooks(self) -> "RetrieverHooks":
        return RetrieverHooks(self)

    def _key(self, stage: Stage) -> str:
        dataset = self.dataset
        key = stage_key(
            self.recipe,
            self.run.seed,
            self._stage,
            shapes=None,
            budgets=self._budgets,
            fields=dataset.schema.fields,
            rows=dataset.rows,
            counter_bytes=None,
            pull=None,
        )
        return f"half-life {dataset.half_life} {key}"

    @torch.no_grad()
    def _begin(self) -> None:
        _, site, embedder = self._parts[0]
        table = getattr(embedder.layer, "table", None)
        if not isinstance(table, Rows):
            return
        if earlier := self.run.earlier:
            head = dict(earlier.head)
            vectors = head.pop(SIDE, None)
            self.network.head.load_state_dict(head)
            if self.network.tower.side and vectors is not None:
                self.network.tower.side.get_parameter("table.weight").copy_(vectors)
            vectors, self._known = earlier.rows_for(embedder, site)
            table.weight.copy_(vectors)
            table.squares = _REMEMBERED_EPOCHS * self._known
        elif not embedder.keyed and len(table.weight) == embedder.index.rows and self._stage == 1:
            dim = self.recipe.dim
            vectors = smoothed(partial(neighbourhoods, self.dataset), site.dictionary.counts, dim)
            if not self.dataset.ordered:  # a step turns a longer vector less
                vectors *= max(FEW_EPOCHS / (self.recipe.epochs or math.inf), 1)
            items = torch.from_numpy(site.keys_by_row(embedder.index)[1:])
            table.weight.mul_(0.2)
            table.weight[1:, :dim] += INITIAL_SPREAD * dim**0.5 * vectors[items]

    def _task(self, first: bool) -> tuple[Sampler, Recipe]:
        news = first and self.run.earlier is not None
        recipe = self.recipe
        has_converged = self.run.resumes and recipe.epochs is None
        if news and has_converged and not self.dataset.ordered:
            recipe = recipe.model_copy(update={"lr": _SETTLING_RATE * recipe.lr})
        return Sampler(self.dataset, self.seed, self.rounds, news), recipe

    def _end(self, first: bool, fisher: Tensor) -> None:
        method, site, embedder = self._parts[0]
        if first and method.updatable and not embedder.costly:
            fisher = fisher.clamp(min=_FADE * self._known)
            self.prior = Prior.of(self.network.head, embedder, site, fisher, self.dataset.rows)
            if side := self.network.tower.side:
                self.prior.head[SIDE] = side.get_parameter("table.weight").detach().cpu().clone()

    def finish(self) -> RetrieverNetwork:
        """Run the remaining stages, and give the network in the form that is saved."""
        while self.advance():
            pass
        method, _, embedder = self._parts[0]
        network = self.network.eval().cpu()
        network.tower.embedder = method.freeze(embedder).eval()
        return network


class RetrieverHooks(StagedHooks):
    """A retriever goes on learning its events where a method asks for soft labels."""

    def __init__(self, fit: RetrieverFit) -> None:
        super().__init__(fit)
        self._fit: RetrieverFit = weakref.proxy(fit)
        self.world = fit.dataset.world

    @property
    def total_loss(self) -> float:
        """Roughly the part of the summed softmax loss that the vectors explain."""
        dataset = self._fit.dataset
        return 0.2 * math.log(len(dataset.log.ids)) * float(dataset.exposure.sum())

    @property
    def measured_share(self) -> float:
        return min(_MEASURED_EVENTS / float(self._fit.dataset.exposure.sum()), 1)

    def own_counts(self) -> None:
        return None

    def restart(self) -> None:
        self._fit.network.head = copy.deepcopy(self._fit.initial_head)

    def use_soft_labels(self) -> None:
        pass

    def _grads(self, embedder: Embedder, batch: SequenceBatch) -> tuple[Ids, Tensor]:
        network = self._fit.network
        with tapped(network, embedder) as tap:
            last, grad = network.loss_grad(batch)
        ((ids, vectors),) = tap
        grads = torch.autograd.grad(last, vectors, grad)[0]
        network.zero_grad()
        return ids, grads

    def held_out_grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        fit = self._fit
        dataset = fit.dataset.whole
        sampler = Sampler(dataset, [*fit.seed, 2], fit.rounds, news=True, only_news=True)
        size = fit.recipe.batch_size
        while True:
            step = int(fit.random.integers(2**31))
            yield self._grads(embedder, next(sampler.batches(size, step + 1, step)))

    def grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        """Near the optimum, the events' gradients are independent, so their cross terms cancel."""
        fit = self._fit
        sampler = Sampler(fit.dataset, [*fit.seed, 1], fit.rounds)
        size = fit.recipe.batch_size
        steps = math.ceil(sampler.steps_per_epoch(size) * self.measured_share)
        with progress("Measuring", steps, "steps") as advance:
            for batch in sampler.batches(size, steps):
                yield self._grads(embedder, batch)
                advance(1)
