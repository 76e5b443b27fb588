"""One fit of one recipe: the loop that runs a method's stages."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from leanrec.backbones import Network, Shape
from leanrec.backbones.lr import LogisticRegression
from leanrec.backbones.network import Head
from leanrec.data.corpus import Corpus
from leanrec.data.examples import Examples
from leanrec.errors import OptionError
from leanrec.nn import Embedder, Ids, Stage
from leanrec.nn.mixed import Mixed
from leanrec.nn.side import Side
from leanrec.training import metrics
from leanrec.training.average import Average
from leanrec.training.calibration import calibrated_loss
from leanrec.training.feed import Feed
from leanrec.training.progress import progress
from leanrec.training.recipe import Recipe
from leanrec.training.trainer import Trainer

# Validation follows each round: a pass, a few passes of a small log, or part of a large one.
_ROUND_STEPS, _ROUND_ROWS = 60, 2_000_000
_MOST_ROUNDS = 60
_PATIENCE = 2
_LEAST_GAIN = 0.0015  # of the loss, over `_PATIENCE` rounds
_WARM_UP_STEPS = 20
_SNAPSHOTS = 8  # per round
_NORM_STEPS = 30
_SEARCH_PASSES, _SEARCH_ROWS, _SEARCH_STEPS, _STEERINGS = 12, 10_000_000, 400, 60
_POLISH_PACE = 0.1

_log = logging.getLogger(__name__)


class Fit:
    """A network in training. `budgets` are the bytes that each of its embedders may take."""

    def __init__(
        self,
        corpus: Corpus,
        recipe: Recipe,
        budgets: Sequence[int] | None,
        device: torch.device,
        seed: int,
    ) -> None:
        self.corpus, self.recipe, self.loss = corpus, recipe, math.inf
        self._device, self._random = device, np.random.default_rng(seed)
        self._targets: np.ndarray | None = None
        sites, self._choices = recipe.sites(corpus, budgets), recipe.methods(corpus.schema)[1]
        with self._seeded():
            self._parts = [(method, site, method.build(site)) for method, site in sites]
            head, side = recipe.head(corpus.schema.layout), None
            if corpus.catalogue and corpus.catalogue.features:
                side = Side(corpus.catalogue, recipe.width, self._random)
        rate = np.average(corpus.train.labels, weights=corpus.train.weights).clip(1e-6, 1 - 1e-6)
        head.rescale(1, math.log(rate / (1 - rate)))
        self._initial_head = copy.deepcopy(head)
        self.network = Network(
            Mixed.of([part[2] for part in self._parts], self._choices), head, side
        )
        self._stages = self._all_stages()

    def _all_stages(self) -> Iterator[Stage]:
        """Each method's stages in turn. A plain first stage is run once for them all."""
        runs = [method.stages(embedder, site, self) for method, site, embedder in self._parts]
        firsts = [next(stages) for stages in runs]
        yield from [first for first in firsts if first.kind == "fit"][:1]
        for first, stages in zip(firsts, runs, strict=True):
            if first.kind != "fit":
                yield first
            yield from stages

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """PyTorch's global generator follows the fit's seed, and is then put back."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._random.integers(2**62)))
            yield

    @property
    def total_loss(self) -> float:
        return self.loss * len(self.corpus.train)

    def advance(self) -> bool:
        """Run the stages up to the next whole fit or polish, if there is one."""
        with self._seeded():
            for stage in self._stages:
                (self._run_linear if stage.kind == "linear" else self._run)(stage)
                if stage.kind in ("fit", "polish"):
                    return True
        return False

    def _run_linear(self, stage: Stage) -> None:
        network, head = self.network, self.network.head
        network.head = Head(LogisticRegression(Shape(network.layout, 0, ())))
        network.head.rescale(1, head.bias.item())
        network.dim = self.recipe.width - 1
        self._run(stage)
        network.head, network.dim = head, self.recipe.dim

    def _run(self, stage: Stage) -> None:
        self.network.to(self._device).train()
        self._feed = Feed(self.corpus, self.network, self._targets, self._random)
        self._per_pass = self._feed.steps_per_pass(self.recipe.batch_size)
        rows_per_step = len(self.corpus.train) / self._per_pass
        trainer = Trainer(self.network, self.recipe.lr, self.recipe.l2 * rows_per_step)
        run = {"search": self._search, "polish": self._polish}.get(stage.kind, self._fit)
        try:
            run(stage, trainer)
        finally:
            trainer.release()
        if math.isinf(self.loss):
            raise OptionError(f"Training diverged with --lr {self.recipe.lr:g}. Give a lower one.")

    def finish(self) -> Network:
        """Run the remaining stages, and give the network in the form that is saved."""
        while self.advance():
            pass
        network = self.network.eval().cpu()
        frozen = [method.freeze(embedder) for method, _, embedder in self._parts]
        return Network(Mixed.of(frozen, self._choices), network.head, network.side).eval()

    def _logits(self, examples: Examples) -> np.ndarray:
        logits = self.network.eval().logits(examples)
        self.network.train()
        return logits

    def _validate(self) -> float:
        valid = self._feed.valid
        return calibrated_loss(valid.labels, self._logits(valid), valid.weights)

    def _renormalise(self) -> None:
        """Averaged weights have batch statistics of their own: measure them."""
        if any(isinstance(module, torch.nn.BatchNorm1d) for module in self.network.modules()):
            with torch.no_grad():
                for batch in self._feed.batches(self.recipe.batch_size, _NORM_STEPS):
                    self.network.fields(batch)

    def _schedule(self) -> tuple[int, int, int]:
        """The most steps to take, and the steps between validations and between snapshots."""
        per_pass, recipe = self._per_pass, self.recipe
        parts = -(-len(self.corpus.train) // _ROUND_ROWS)
        per_round = -(-per_pass // parts) if parts > 1 else -(-_ROUND_STEPS // per_pass) * per_pass
        total = (recipe.epochs or 0) * per_pass or max(_MOST_ROUNDS * per_round, 3 * per_pass)
        # A snapshot reads every weight, so a large table gets fewer of them.
        floats = sum(weight.numel() for weight in self.network.parameters())
        per_step = recipe.batch_size * len(self.network.layout.owners) * max(recipe.width, 8)
        between = max(min(per_round, total) // _SNAPSHOTS, min(8 * floats // per_step, total // 4))
        return total, total if recipe.epochs else per_round, max(between, 1)

    def _fit(self, stage: Stage, trainer: Trainer) -> None:
        total, per_round, between = self._schedule()
        average, losses = Average(self.network), []
        rows = self.recipe.epochs and self.recipe.epochs * len(self.corpus.train)
        with progress(stage.name, rows) as advance:
            for done, batch in enumerate(self._feed.batches(self.recipe.batch_size, total), 1):
                trainer.step(batch, min(done / _WARM_UP_STEPS, 1))
                advance(batch.size)
                check = done % per_round == 0 or done == total
                if check or done % between == 0:
                    trainer.settle()
                    average.add()
                if not check:
                    continue
                with average.in_use():
                    self._renormalise()
                    losses.append(self._validate())
                if losses[-1] == min(losses):
                    average.keep()
                before = min(losses[:-_PATIENCE], default=math.inf)
                if done >= self._per_pass and not min(losses) < before * (1 - _LEAST_GAIN):
                    break
        average.finish()
        self.loss = min(losses)
        _log.info(
            "%s (%s): validation log loss %.4f after %.3g passes.",
            *(stage.name, self.recipe, self.loss, done / self._per_pass),
        )

    def _search(self, stage: Stage, trainer: Trainer) -> None:
        passes = min(_SEARCH_PASSES, max(_SEARCH_ROWS // len(self.corpus.train), 1))
        total = (self.recipe.epochs or 0) * self._per_pass or max(
            passes * self._per_pass, _SEARCH_STEPS
        )
        with progress(stage.name) as advance:
            for done, batch in enumerate(self._feed.batches(self.recipe.batch_size, total), 1):
                trainer.step(batch, min(done / _WARM_UP_STEPS, 1))
                advance(batch.size)
                if stage.steer and done * _STEERINGS % total < _STEERINGS:
                    trainer.settle()
                    stage.steer(done / total)
        self.loss = self._validate()
        _log.info("%s (%s): validation log loss %.4f.", stage.name, self.recipe, self.loss)

    def _polish(self, stage: Stage, trainer: Trainer) -> None:
        start = self._validate()
        saved = {name: value.clone() for name, value in self.network.state_dict().items()}
        total = min(stage.steps, 3 * self._per_pass)
        with progress(stage.name) as advance:
            for done, batch in enumerate(self._feed.batches(self.recipe.batch_size, total)):
                trainer.step(batch, _POLISH_PACE * (1 - done / total))
                advance(batch.size)
        trainer.settle()
        self.loss = min(self._validate(), start)
        if self.loss == start:
            self.network.load_state_dict(saved)
        _log.info("%s: validation log loss %.4f, polished to %.4f.", stage.name, start, self.loss)

    def counted(self, title: str, steps: int) -> Iterator[int]:
        with progress(title, steps, "steps") as advance:
            for step in range(steps):
                yield step
                advance(1)

    def restart(self) -> None:
        self.network.head = copy.deepcopy(self._initial_head)

    def hold_predictions(self) -> None:
        self._targets = metrics.probabilities(self._logits(self._feed.train)).astype(np.float32)

    def slopes(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        network, rows = self.network.eval(), len(self.corpus.train)
        size = int(np.clip(rows // 200, 16, 4096))
        with progress("Measuring", rows) as advance:
            for batch in self._feed.batches(size, self._feed.steps_per_pass(size)):
                embedder.tap = []
                logits = network(batch)
                ((ids, vectors),), embedder.tap = embedder.tap, None
                # With a random sign for each example, the cross terms of a row's slope cancel.
                signs = self._random.choice(np.array([-1, 1], np.float32), batch.size)
                signs *= 1 if batch.weights is None else np.sqrt(batch.weights)
                chance = logits.detach().sigmoid()
                push = (chance * (1 - chance)).sqrt() * torch.from_numpy(signs).to(self._device)
                yield ids, torch.autograd.grad(logits, vectors, push)[0]
                advance(batch.size)
