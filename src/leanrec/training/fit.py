"""One fit of one recipe: the loop that runs a method's stages."""

import logging
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from leanrec.backbones import Network
from leanrec.data.corpus import Corpus
from leanrec.data.examples import Examples
from leanrec.errors import OptionError
from leanrec.nn import Embedder, Site, Stage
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
_POLISH_STEPS, _POLISH_PACE = 600, 0.1

_log = logging.getLogger(__name__)


class Fit:
    """A network in training. `budget` is the bytes that its embedder may take."""

    def __init__(
        self, corpus: Corpus, recipe: Recipe, budget: int | None, device: torch.device, seed: int
    ) -> None:
        self.corpus, self.recipe, self.loss = corpus, recipe, math.inf
        self._method, self._device = recipe.method, device
        self._random = np.random.default_rng(seed)
        self.targets = corpus.train.labels
        site = Site(corpus.dictionary, recipe.width, recipe.min_count, budget)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = Network(self._method.build(site), recipe.head(corpus.schema.layout))
        rate = np.average(corpus.train.labels, weights=corpus.train.weights).clip(1e-6, 1 - 1e-6)
        self.network.head.rescale(1, math.log(rate / (1 - rate)))
        self._stages = self._method.stages(self.network.embedder, site, self)

    @property
    def total_loss(self) -> float:
        return self.loss * len(self.corpus.train)

    def advance(self) -> bool:
        """Run the method's next stage, if it has one."""
        if (stage := next(self._stages, None)) is None:
            return False
        self.network.to(self._device).train()
        self._feed = Feed(self.corpus, self.network.embedder, self.targets, self._random)
        self._per_pass = self._feed.steps_per_pass(self.recipe.batch_size)
        rows_per_step = len(self.corpus.train) / self._per_pass
        trainer = Trainer(self.network, self.recipe.lr, self.recipe.l2 * rows_per_step)
        try:
            (self._fit if stage.kind == "fit" else self._polish)(stage, trainer)
        finally:
            trainer.release()
        if math.isinf(self.loss):
            raise OptionError(f"Training diverged with --lr {self.recipe.lr:g}. Give a lower one.")
        return True

    def finish(self) -> Network:
        """Run the remaining stages, and give the network in the form that is saved."""
        while self.advance():
            pass
        return Network(self._method.freeze(self.network.embedder.eval()), self.network.head).cpu()

    def _logits(self, examples: Examples) -> np.ndarray:
        logits = self.network.eval().logits(examples)
        self.network.train()
        return logits

    def _validate(self) -> float:
        valid = self._feed.valid
        return calibrated_loss(valid.labels, self._logits(valid), valid.weights)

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

    def _polish(self, stage: Stage, trainer: Trainer) -> None:
        start = self._validate()
        saved = {name: value.clone() for name, value in self.network.state_dict().items()}
        total = min(_POLISH_STEPS, 3 * self._per_pass)
        with progress(stage.name) as advance:
            for done, batch in enumerate(self._feed.batches(self.recipe.batch_size, total)):
                trainer.step(batch, _POLISH_PACE * (1 - done / total))
                advance(batch.size)
        trainer.settle()
        self.loss = min(self._validate(), start)
        if self.loss == start:
            self.network.load_state_dict(saved)
        _log.info("%s: validation log loss %.4f, polished to %.4f.", stage.name, start, self.loss)

    def hold_predictions(self) -> None:
        self.targets = metrics.probabilities(self._logits(self._feed.train)).astype(np.float32)

    def slopes(self, embedder: Embedder) -> Iterator[tuple[Tensor, Tensor]]:
        network, rows = self.network.eval(), len(self.corpus.train)
        size = int(np.clip(rows // 200, 16, 4096))
        with progress("Measuring", rows) as advance:
            for batch in self._feed.batches(size, self._feed.steps_per_pass(size)):
                with torch.no_grad():
                    ids, matrix, starts, inverse = network.embed(batch)
                fields = network.fields(batch, matrix.requires_grad_(), starts, inverse)
                logits = network.head(fields)
                # With a random sign for each example, the cross terms of a row's slope cancel.
                signs = self._random.choice(np.array([-1, 1], np.float32), batch.size)
                signs *= 1 if batch.weights is None else np.sqrt(batch.weights)
                chance = logits.detach().sigmoid()
                push = (chance * (1 - chance)).sqrt() * torch.from_numpy(signs).to(self._device)
                yield ids.cpu(), torch.autograd.grad(logits, matrix, push)[0].cpu()
                advance(batch.size)
