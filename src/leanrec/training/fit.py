"""One fit of one recipe: a method's stages, one after another."""

import copy
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from leanrec.backbones import Network, Shape
from leanrec.backbones.lr import LogisticRegression
from leanrec.backbones.network import Head
from leanrec.dataset.dataset import Dataset
from leanrec.errors import OptionError
from leanrec.nn import Embedder, Method, Site, Stage
from leanrec.nn.method import TrainerHooks
from leanrec.nn.mixed import Mixed
from leanrec.nn.side import Side
from leanrec.training.checkpoint.keys import stage_key
from leanrec.training.checkpoint.stages import StageCache, State, under, within
from leanrec.training.hooks import FitHooks
from leanrec.training.loader import Loader
from leanrec.training.loop import Loop, valid_raw
from leanrec.training.recipe import Recipe
from leanrec.training.warm_start import PULL, Anchored, Prior

_WHOLE_FITS = ("fit", "linear")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What all the fits of one run share."""

    device: torch.device
    seed: int = 0
    stage_cache: StageCache = field(default_factory=StageCache)
    earlier: Prior | None = None
    """For an update: where to start."""
    pull: float = PULL
    """For an update: how firmly vectors are held there."""
    keep_prior: bool = False
    """Whether to keep what a later update needs."""
    epochs: Mapping[str, float] = field(default_factory=dict)
    """How long each whole fit is, by its stage's name, where an earlier `Fit` has settled that."""
    resumes: bool = False
    """Whether `earlier` is of this same log, and lacks only its held-out rows."""


class _Part(NamedTuple):
    """One method, and the embedder that it trains."""

    method: Method
    site: Site
    embedder: Embedder


class Fit:
    """A network in training. `budgets` are the bytes that each of its embedders may take.

    It follows from its arguments alone, so a stage that the stage cache holds is read and not run.
    """

    def __init__(
        self, dataset: Dataset, recipe: Recipe, budgets: Sequence[int] | None, run: Run
    ) -> None:
        self.dataset = dataset
        self.recipe = recipe
        self.loss = math.inf
        self.prior: Prior | None = None
        self.epochs: dict[str, float] = {}
        """After how many epochs each whole fit was at its best, by its stage's name."""
        self._replaying = True
        self.run = run
        self._budgets = budgets
        self._stage = 0
        self._fitted = False
        self.random = np.random.default_rng(0)
        self.soft_labels: tuple[Dataset, list[np.ndarray]] | None = None
        """Once a method asks for them: the rows to train on, and each shard's targets."""
        earlier = len(run.earlier.vectors) if run.earlier else 0
        steps = (recipe.epochs or math.inf) * dataset.rows / recipe.batch_size
        sites = [
            (method, replace(site, earlier=earlier, steps=steps))
            for method, site in recipe.sites(dataset, budgets)
        ]
        self._choices = recipe.methods(dataset.schema)[1]
        with self._seeded():
            self._parts = [_Part(method, site, method.build(site)) for method, site in sites]
            head = recipe.head(dataset.schema.layout)
            side = None
            if dataset.catalogue and dataset.catalogue.features:
                side = Side(dataset.catalogue, recipe.width, self.random)
        head.rescale(1, dataset.objective.baseline(dataset.mean_label))
        if run.earlier:
            head.load_state_dict(run.earlier.head)
        self.initial_head = copy.deepcopy(head)
        embedder = Mixed.of([part.embedder for part in self._parts], self._choices)
        self.network = Network(embedder, head, side)
        self._stages = self._all_stages()

    @property
    def seed(self) -> list[int]:
        """That of the present stage."""
        return [self.run.seed, self._stage]

    @property
    def known_rows(self) -> float:
        """How many rows the model stands on: its own and, in an update, what is left of the old."""
        earlier = self.run.earlier
        dataset = self.dataset
        own = dataset.only_held_out().rows if self.run.resumes else dataset.rows
        return own + (earlier.rows if earlier else 0)

    @property
    def _dense_share(self) -> float:
        """Of the learning rate, for an update's dense weights.

        Nothing anchors them, so a few new rows must not move them as far as all the old ones did.
        """
        old = self.run.earlier.rows if self.run.earlier else 0
        return max(min((self.known_rows - old) / max(old, 1), 1) ** 2, 1e-6)

    @property
    def _penalty(self) -> float:
        """The L2 penalty on the summed loss."""
        return self.recipe.l2 * self.dataset.rows

    def _all_stages(self) -> Iterator[Stage]:
        """Each method's stages in turn. A plain first stage is run once for them all."""
        hooks: TrainerHooks = FitHooks(self)  # type: ignore[assignment]
        runs = [method.stages(embedder, site, hooks) for method, site, embedder in self._parts]
        firsts = [next(stages) for stages in runs]
        yield from [first for first in firsts if first.kind == "fit"][:1]
        for first, stages in zip(firsts, runs, strict=True):
            if first.kind != "fit":
                yield first
            yield from stages

    def _reseed(self, *moment: int) -> None:
        """Randomness follows from where the fit is, so none has to be saved."""
        self.random.bit_generator.state = np.random.PCG64([*self.seed, *moment]).state
        torch.default_generator.manual_seed(int(self.random.integers(2**62)))

    @contextmanager
    def _seeded(self, *moment: int) -> Iterator[None]:
        """PyTorch's global generator is put back afterwards."""
        with torch.random.fork_rng(devices=[]):
            self._reseed(*moment)
            yield

    def advance(self, bar: float = math.inf) -> bool:
        """Run the stages up to the next whole fit or fine-tuning, if there is one.

        A fit that has no hope of a loss below `bar` ends early.
        """
        with self._seeded(1):
            for stage in self._stages:
                self._stage += 1
                if stage.kind == "linear":
                    self._run_linear(stage)
                else:
                    self._run_stage(stage, bar)
                self._reseed(2)
                if stage.kind in ("fit", "finetune"):
                    return True
        return False

    def _run_linear(self, stage: Stage) -> None:
        network = self.network
        head = network.head
        network.head = Head(LogisticRegression(Shape(network.layout, 0, ())))
        network.head.rescale(1, head.bias.item())
        network.dim = self.recipe.width - 1
        self._run_stage(stage, math.inf)
        network.head = head
        network.dim = self.recipe.dim

    def _key(self, stage: Stage) -> str:
        shared = self._stage == 1 and stage.kind != "search"  # serves any budget that it suits
        dataset = self.dataset
        return stage_key(
            self.recipe,
            self.run.seed,
            self._stage,
            shapes=[weight.shape for weight in self.network.parameters()] if shared else None,
            budgets=self._budgets,
            fields=dataset.schema.fields,
            rows=dataset.rows,
            counter_bytes=len(dataset.counters.encoded) if dataset.counters else None,
            pull=self.run.pull if self.run.earlier else None,
        )

    def _run_stage(self, stage: Stage, bar: float) -> None:
        method, site, embedder = self._parts[0]
        first = stage.kind == "fit" and not self._fitted
        self._fitted |= first
        if first and self.run.earlier:
            linear = self.recipe.width > self.recipe.dim
            self.run.earlier.anchor(embedder, site, self._penalty, linear, self.run.pull)
        network = self.network.to(self.run.device).train()
        key = self._key(stage)
        if self.dataset.world.size > 1:  # a graph of items comes from one rank's histories
            network.load_state_dict(self.dataset.world.broadcast(network.state_dict()))
        dataset, targets = self.soft_labels or (self.dataset, None)
        if first and self.run.resumes:
            dataset = dataset.only_held_out()
        self._loader = Loader(dataset, network, self.seed, self.random, targets)
        state = self._recalled(stage, key, bar)
        if state:
            network.load_state_dict(within("network", state))
        if not state or "loss" not in state["notes"]:
            state = self._loop(stage, bar, key, state)
        self.loss = state["notes"]["loss"]
        if "epochs" in state["notes"]:
            self.epochs[stage.name] = state["notes"]["epochs"]
        if math.isinf(self.loss):
            raise OptionError(f"Training diverged with --lr {self.recipe.lr:g}. Give a lower one.")
        fisher = torch.as_tensor(state["evidence"])
        if isinstance(table := getattr(embedder.layer, "table", None), Anchored):
            embedder.layer.table, fisher = table.folded(fisher)
        has_table = not embedder.costly  # DHE can be told to train no table
        if self.run.keep_prior and first and method.updatable and has_table:
            self.prior = Prior.of(network.head, embedder, site, fisher, self.known_rows)

    def _recalled(self, stage: Stage, key: str, bar: float) -> State | None:
        """What the stage cache holds of the stage, if it follows from the stages before."""
        if not self._replaying:
            return None
        state = self.dataset.world.broadcast(self.run.stage_cache.load(key))
        notes = state["notes"] if state else {}
        lacks_length = stage.kind in _WHOLE_FITS and "loss" in notes and "epochs" not in notes
        if lacks_length or notes.get("gave_up_at", math.inf) < bar:
            state = None
        self._replaying = state is not None
        return state

    def _loop(self, stage: Stage, bar: float, key: str, start: State | None) -> State:
        """Run the stage from `start`, and give its result as the stage cache now has it."""
        stage_cache = self.run.stage_cache
        network = self.network

        def pause(loop: Loop) -> None:
            if stage_cache.due:
                stage_cache.save(key, under("network", network.state_dict()) | loop.state())
            self._reseed(3, self.dataset.world.rank, loop.done)

        recipe = self.recipe
        if self.run.resumes and not self.soft_labels:
            # The penalty on the summed loss stays as it was.
            recipe = recipe.model_copy(update={"l2": self._penalty / self._loader.dataset.rows})
        if isinstance(table := getattr(self._parts[0].embedder.layer, "table", None), Anchored):
            recipe = recipe.model_copy(update={"lr": recipe.lr * self._dense_share})
            table.rate = 1 / self._dense_share
        epochs = self.run.epochs.get(stage.name)
        loop = Loop(stage, network, self._loader, recipe, bar, pause, epochs)
        if start:
            loop.restore(start)
            start.clear()
            _log.info("Resuming after %.3g epochs.", loop.epochs)
        began = time.perf_counter()
        notes = {"loss": loop.run(), "seconds": time.perf_counter() - began}
        if loop.gave_up:
            notes["gave_up_at"] = bar
        if stage.kind in _WHOLE_FITS:
            notes["epochs"] = loop.best_epochs
        state = {"evidence": loop.trainer.squares / max(loop.epochs, 1), "notes": notes}
        stage_cache.save(key, under("network", network.state_dict()) | state)
        return state

    def valid_raw(self) -> np.ndarray:
        """The raw outputs of the validation rows, after the last stage that was run."""
        return valid_raw(self.network, self._loader)

    def finish(self) -> Network:
        """Run the remaining stages, and give the network in the form that is saved."""
        while self.advance():
            pass
        network = self.network.eval().cpu()
        frozen = [part.method.freeze(part.embedder) for part in self._parts]
        return Network(Mixed.of(frozen, self._choices), network.head, network.side).eval()
