"""One fit of one recipe: a method's stages, one after another."""

import copy
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from leanrec.backbones import Network, Shape
from leanrec.backbones.lr import LogisticRegression
from leanrec.backbones.network import Head
from leanrec.dataset.dataset import Dataset
from leanrec.errors import OptionError
from leanrec.nn import Embedder, Ids, Stage
from leanrec.nn.mixed import Mixed
from leanrec.nn.side import Side
from leanrec.progress import progress
from leanrec.training.checkpoint.stages import StageCache, State, under, within
from leanrec.training.loader import Loader
from leanrec.training.loop import Loop, valid_raw
from leanrec.training.recipe import Recipe
from leanrec.training.warm_start import PULLS, Anchored, Prior

_MEASURED_ROWS = 2_500_000  # as many as a fine-tuning can use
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
    pull: float = PULLS[0]
    """For an update: how firmly vectors are held there."""
    keep_prior: bool = False
    """Whether to keep what a later update needs."""
    epochs: Mapping[str, float] = field(default_factory=dict)
    """How long each whole fit is, by its stage's name, where an earlier `Fit` has settled that."""
    resumes: bool = False
    """Whether `earlier` is of this same log, and lacks only its held-out rows."""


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
        self.world = dataset.world
        self.prior: Prior | None = None
        self.epochs: dict[str, float] = {}
        """After how many each whole fit was at its best, by its stage's name."""
        self._replaying = True
        self._run = run
        self._budgets = budgets
        self._stage = 0
        self._fitted = False
        self._random = np.random.default_rng(0)
        self._taught: tuple[Dataset, list[np.ndarray]] | None = None
        earlier = len(run.earlier.vectors) if run.earlier else 0
        steps = (recipe.epochs or math.inf) * dataset.rows / recipe.batch_size
        sites = [
            (method, replace(site, earlier=earlier, steps=steps))
            for method, site in recipe.sites(dataset, budgets)
        ]
        self._choices = recipe.methods(dataset.schema)[1]
        with self._seeded():
            self._parts = [(method, site, method.build(site)) for method, site in sites]
            head = recipe.head(dataset.schema.layout)
            side = None
            if dataset.catalogue and dataset.catalogue.features:
                side = Side(dataset.catalogue, recipe.width, self._random)
        head.rescale(1, dataset.objective.baseline(dataset.mean_label))
        if run.earlier:
            head.load_state_dict(run.earlier.head)
        self._initial_head = copy.deepcopy(head)
        self.network = Network(
            Mixed.of([part[2] for part in self._parts], self._choices), head, side
        )
        self._stages = self._all_stages()

    @property
    def _known_rows(self) -> float:
        """How many rows the model stands on: its own and, in an update, what is left of the old."""
        earlier = self._run.earlier
        dataset = self.dataset
        own = dataset.only_held_out().rows if self._run.resumes else dataset.rows
        return own + (earlier.rows if earlier else 0)

    @property
    def _dense_share(self) -> float:
        """Of the learning rate, for an update's dense weights.

        Nothing anchors them, so a few new rows must not move them as far as all the old ones did.
        """
        old = self._run.earlier.rows if self._run.earlier else 0
        return max(min((self._known_rows - old) / max(old, 1), 1) ** 2, 1e-6)

    @property
    def _penalty(self) -> float:
        """The L2 penalty on the summed loss."""
        return self.recipe.l2 * self.dataset.rows

    def _all_stages(self) -> Iterator[Stage]:
        """Each method's stages in turn. A plain first stage is run once for them all."""
        runs = [method.stages(embedder, site, self) for method, site, embedder in self._parts]
        firsts = [next(stages) for stages in runs]
        yield from [first for first in firsts if first.kind == "fit"][:1]
        for first, stages in zip(firsts, runs, strict=True):
            if first.kind != "fit":
                yield first
            yield from stages

    def _reseed(self, *moment: int) -> None:
        """Randomness follows from where the fit is, so none has to be saved."""
        seed = [self._run.seed, self._stage, *moment]
        self._random.bit_generator.state = np.random.PCG64(seed).state
        torch.default_generator.manual_seed(int(self._random.integers(2**62)))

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
        head = self.network.head
        network.head = Head(LogisticRegression(Shape(network.layout, 0, ())))
        network.head.rescale(1, head.bias.item())
        network.dim = self.recipe.width - 1
        self._run_stage(stage, math.inf)
        network.head = head
        network.dim = self.recipe.dim

    def _key(self, stage: Stage) -> str:
        """All that the stage's result depends on. A first fit serves any budget that it suits."""
        shared = self._stage == 1 and stage.kind != "search"
        sizes = [weight.shape for weight in self.network.parameters()] if shared else self._budgets
        dataset = self.dataset
        counters = dataset.counters and len(dataset.counters.encoded)
        return f"pull {self._run.pull} " * bool(self._run.earlier) + repr(
            (
                self.recipe,
                self._run.seed,
                self._stage,
                sizes,
                dataset.schema.fields,
                dataset.rows,
                counters,
            )
        )

    def _run_stage(self, stage: Stage, bar: float) -> None:
        method, site, embedder = self._parts[0]
        first = stage.kind == "fit" and not self._fitted
        self._fitted |= first
        if first and self._run.earlier:
            linear = self.recipe.width > self.recipe.dim
            self._run.earlier.anchor(embedder, site, self._penalty, linear, self._run.pull)
        network = self.network.to(self._run.device).train()
        key = self._key(stage)
        if self.world.size > 1:  # a graph of items comes from one rank's histories
            network.load_state_dict(self.world.broadcast(network.state_dict()))
        dataset, targets = self._taught or (self.dataset, None)
        if first and self._run.resumes:
            dataset = dataset.only_held_out()
        self._loader = Loader(
            dataset, network, [self._run.seed, self._stage], self._random, targets
        )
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
        if self._run.keep_prior and first and method.updatable and has_table:
            self.prior = Prior.of(network.head, embedder, site, fisher, self._known_rows)

    def _recalled(self, stage: Stage, key: str, bar: float) -> State | None:
        """What the stage cache holds of the stage, if it follows from the stages before."""
        state = self.world.broadcast(self._run.stage_cache.load(key)) if self._replaying else None
        notes = state["notes"] if state else {}
        lacks_length = stage.kind in _WHOLE_FITS and "loss" in notes and "epochs" not in notes
        if lacks_length or notes.get("gave_up_at", math.inf) < bar:
            state = None
        self._replaying = state is not None
        return state

    def _loop(self, stage: Stage, bar: float, key: str, start: State | None) -> State:
        """Run the stage from `start`, and give its result as the stage cache now has it."""
        stage_cache = self._run.stage_cache
        network = self.network

        def pause(loop: Loop) -> None:
            if stage_cache.due:
                stage_cache.save(key, under("network", network.state_dict()) | loop.state())
            self._reseed(3, self.world.rank, loop.done)

        recipe = self.recipe
        if self._run.resumes and not self._taught:  # the penalty on the summed loss stays as it was
            recipe = recipe.model_copy(update={"l2": self._penalty / self._loader.dataset.rows})
        if isinstance(table := getattr(self._parts[0][2].layer, "table", None), Anchored):
            recipe = recipe.model_copy(update={"lr": recipe.lr * self._dense_share})
            table.rate = 1 / self._dense_share
        epochs = self._run.epochs.get(stage.name)
        loop = Loop(stage, network, self._loader, recipe, bar, pause, epochs)
        if start:
            loop.restore(start)
            start.clear()
            _log.info("Resuming after %.3g epochs.", loop.epochs)
        began = time.perf_counter()
        notes = {"loss": loop.run(), "seconds": time.perf_counter() - began}
        notes |= {"gave_up_at": bar} if loop.gave_up else {}
        notes |= {"epochs": loop.best_epochs} if stage.kind in _WHOLE_FITS else {}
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
        frozen = [method.freeze(embedder) for method, _, embedder in self._parts]
        return Network(Mixed.of(frozen, self._choices), network.head, network.side).eval()

    @property
    def total_loss(self) -> float:
        return self.loss * self._known_rows

    def counted(self, title: str, steps: int) -> Iterator[int]:
        with progress(title, steps, "steps") as advance:
            for step in range(steps):
                yield step
                advance(1)

    def restart(self) -> None:
        self.network.head = copy.deepcopy(self._initial_head)

    def remember(self, weights: dict[str, Tensor]) -> None:
        if self.prior:
            later = {name: value.detach().cpu().clone() for name, value in weights.items()}
            self.prior = replace(self.prior, later=later)

    def recall(self) -> dict[str, Tensor]:
        return self._run.earlier.later if self._run.earlier else {}

    def _sample(self) -> Loader:
        dataset = self.dataset.sample(_MEASURED_ROWS)
        seed = [self._run.seed, self._stage, 1]
        return Loader(dataset, self.network.eval(), seed, self._random)

    def use_soft_labels(self) -> None:
        loader = self._sample()
        parts = map(loader.to_score, loader.dataset.train)
        predict = self.dataset.objective.predict
        targets = [predict(self.network.logits(part)).astype(np.float32) for part in parts]
        self._taught = loader.dataset, targets

    @property
    def measured_share(self) -> float:
        return self.dataset.sample(_MEASURED_ROWS).rows / self.dataset.rows

    def own_counts(self) -> np.ndarray | None:
        if self._known_rows == self.dataset.rows:
            return None
        counts = np.zeros(len(self.dataset.vocabulary.keys))
        for examples in self.dataset.train:
            examples.count_ids(counts)
        return self.world.all_reduce(counts)

    def grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        loader = self._sample()
        size = int(np.clip(loader.dataset.rows // 200, 16, 4096))
        with progress("Measuring", len(loader.dataset.train)) as advance:
            for batch in loader.batches(size, loader.steps_per_epoch(size)):
                embedder.tap = []
                raw = self.network(batch)
                ((ids, vectors),) = embedder.tap
                embedder.tap = None
                # With a random sign for each example, the cross terms of a row's gradient cancel.
                signs = self._random.choice(np.array([-1, 1], np.float32), batch.size)
                signs *= 1 if batch.weights is None else np.sqrt(batch.weights)
                spread = self.dataset.objective.hessian_torch(raw.detach()).sqrt()
                push = spread * torch.from_numpy(signs).to(raw.device)
                yield ids, torch.autograd.grad(raw, vectors, push)[0]
                advance(batch.size)
