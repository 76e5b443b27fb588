"""The steps of one stage of training, which can stop and go on at any sixteenth step."""

import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.nn import Stage
from leanrec.progress import progress
from leanrec.training.average import Average
from leanrec.training.checkpoint.stages import State, under, within
from leanrec.training.loader import Loader
from leanrec.training.recipe import Recipe
from leanrec.training.trainer import Trainer

# Validation follows each round: an epoch, a few epochs of a small log, or part of a large one.
_ROUND_STEPS = 60
_ROUND_ROWS = 2_000_000
_MOST_ROUNDS = 60
_LEAST_PATIENCE = 2  # rounds
_MOST_PATIENCE = 5
_LEAST_GAIN = 0.0015  # of the loss, over those rounds
_HOPE = 8  # rounds for which a fit may go on gaining as it has of late
_WARM_UP_STEPS = 20
_SNAPSHOTS = 8  # per round
_NORM_STEPS = 30
_SEARCH_EPOCHS = 12
_SEARCH_ROWS = 10_000_000
_SEARCH_STEPS = 400
_STEERINGS = 60
_FINETUNE_LR_SCALE = 0.1
_PAUSES = 16

_log = logging.getLogger(__name__)


def valid_raw(network: Network, loader: Loader) -> np.ndarray:
    """The raw outputs of the validation rows, of which each rank scores a part."""
    world = loader.dataset.world
    rows = len(loader.valid)
    training = network.training
    part = loader.valid.slice(
        rows * world.rank // world.size, rows * (world.rank + 1) // world.size
    )
    raw = network.eval().raw(part)
    network.train(training)
    return np.concatenate(world.gather(raw))


class Loop:
    """`pause` is called with the loop wherever its `state` is whole.

    A whole fit gives up once it has no hope of a loss below `bar`. Given `epochs`, it runs that
    many, whatever the validation rows say.
    """

    def __init__(
        self,
        stage: Stage,
        network: Network,
        loader: Loader,
        recipe: Recipe,
        bar: float,
        pause: Callable[["Loop"], None],
        epochs: float | None = None,
    ) -> None:
        self._stage = stage
        self._network = network
        self._loader = loader
        self._recipe = recipe
        self._bar = bar
        self._pause = pause
        self._objective = loader.dataset.objective
        self._rows = loader.dataset.rows
        self._per_epoch = loader.steps_per_epoch(recipe.batch_size)
        decay = recipe.l2 * self._rows / self._per_epoch
        homes = {weight: weight.data for weight in network.parameters()}
        self.trainer = Trainer(network, self._objective, recipe.lr, decay, loader.dataset.world)
        self._average = None if stage.kind == "search" else Average(network, homes)
        self._losses: list[float] = []
        self.done = 0
        self.gave_up = False
        fixed = epochs or recipe.epochs
        self._fixed_steps = max(round(fixed * self._per_epoch), 1) if fixed else None

    @property
    def epochs(self) -> float:
        return self.done / self._per_epoch

    @property
    def best_epochs(self) -> float:
        """The epochs after which a whole fit that has ended was at its best."""
        total, per_round, _ = self._schedule()
        return min((int(np.argmin(self._losses)) + 1) * per_round, total) / self._per_epoch

    def state(self) -> State:
        """All that going on needs, beside the network's weights."""
        average = under("average", self._average.state()) if self._average else {}
        notes = {"done": self.done, "losses": self._losses, "stage": self._stage.notes}
        return {**under("trainer", self.trainer.state()), **average, "notes": notes}

    def restore(self, state: State) -> None:
        self.trainer.restore(within("trainer", state))
        if self._average:
            self._average.restore(within("average", state))
        self.done = state["notes"]["done"]
        self._losses = state["notes"]["losses"]
        self._stage.notes.update(state["notes"]["stage"])

    def run(self) -> float:
        """Take the steps that are left. Gives the validation loss."""
        try:
            kinds = {"search": self._search, "finetune": self._finetune}
            return kinds.get(self._stage.kind, self._fit)()
        finally:
            self.trainer.release()

    def _steps(
        self, total: int, lr_scale: Callable[[int], float], known: bool = True
    ) -> Iterator[int]:
        size = self._rows / self._per_epoch
        with progress(self._stage.name, round(total * size) if known else None) as advance:
            advance(round(self.done * size))
            self._pause(self)
            for batch in self._loader.batches(self._recipe.batch_size, total, self.done):
                self.trainer.step(batch, lr_scale(self.done))
                self.done += 1
                advance(round(size))
                yield self.done
                if self.done % _PAUSES == 0 and self.done < total:
                    self._pause(self)

    def _validate(self) -> float:
        """The loss that the model will have once it is calibrated. Infinite if it has diverged."""
        valid = self._loader.valid
        raw = valid_raw(self._network, self._loader)
        if not np.isfinite(raw).all():
            return math.inf
        raw = self._objective.calibrated(valid.labels, raw, valid.weights)
        return self._objective.mean_loss(valid.labels, raw, valid.weights)

    def _report(self, form: str, *figures: float) -> None:
        rows = "training" if self._loader.dataset.validates_in_sample else "validation"
        title = f"{self._stage.name} ({self._recipe})"
        _log.info("%s: %s %s " + form, title, rows, self._objective.loss_name, *figures)

    def _renormalise(self) -> None:
        """Averaged weights have batch statistics of their own: measure them."""
        if any(isinstance(module, torch.nn.BatchNorm1d) for module in self._network.modules()):
            with torch.no_grad():
                for batch in self._loader.batches(self._recipe.batch_size, _NORM_STEPS):
                    self._network.fields(batch)

    def _schedule(self) -> tuple[int, int, int]:
        """The most steps to take, and the steps between validations and between snapshots."""
        per_epoch = self._per_epoch
        recipe = self._recipe
        parts = -(-self._rows // _ROUND_ROWS)
        per_round = (
            -(-per_epoch // parts) if parts > 1 else -(-_ROUND_STEPS // per_epoch) * per_epoch
        )
        total = self._fixed_steps or max(_MOST_ROUNDS * per_round, 3 * per_epoch)
        # A snapshot reads every weight, so a large table gets fewer of them.
        floats = sum(weight.numel() for weight in self._network.parameters())
        per_step = recipe.batch_size * len(self._network.layout.vocabs) * max(recipe.width, 8)
        between = max(min(per_round, total) // _SNAPSHOTS, min(8 * floats // per_step, total // 4))
        return total, self._fixed_steps or per_round, max(between, 1)

    def _should_stop(self) -> bool:
        # A second epoch over a large log starts by getting worse, so a whole one is waited for.
        patience = min(max(-(-self._rows // _ROUND_ROWS), _LEAST_PATIENCE), _MOST_PATIENCE)
        best = min(self._losses)
        before = min(self._losses[:-patience], default=math.inf)
        self.gave_up = best - _HOPE / patience * (before - best) > self._bar
        return self.gave_up or not best < before * (1 - _LEAST_GAIN)

    def _fit(self) -> float:
        total, per_round, between = self._schedule()
        average = self._average
        losses = self._losses
        assert average
        for done in self._steps(total, _warming, known=bool(self._fixed_steps)):
            check = done % per_round == 0 or done == total
            if check or done % between == 0:
                average.add(self.trainer.blend)
            if not check:
                continue
            with average.in_use():
                self._renormalise()
                losses.append(self._validate())
            if losses[-1] == min(losses):
                average.keep()
            if done >= self._per_epoch and self._should_stop():
                break
        average.finish()
        self._report("%.4f after %.3g epochs.", min(losses), self.epochs)
        return min(losses)

    def _search(self) -> float:
        stage = self._stage
        epochs = min(_SEARCH_EPOCHS, max(_SEARCH_ROWS // self._rows, 1))
        total = self._fixed_steps or max(epochs * self._per_epoch, _SEARCH_STEPS)
        for done in self._steps(total, _warming):
            if stage.steer and done * _STEERINGS % total < _STEERINGS:
                self.trainer.apply_decay()
                stage.steer(done / total)
        loss = self._validate()
        self._report("%.4f.", loss)
        return loss

    def _finetune(self) -> float:
        assert self._average  # it is never added to, and so holds the weights from the start
        if not self._losses:
            self._losses.append(self._validate())
            self._average.keep()
        if self._losses[0] < self._stage.enough:
            return self._losses[0]
        total = min(self._stage.steps, 3 * self._per_epoch)
        for _ in self._steps(total, lambda done: _FINETUNE_LR_SCALE * (1 - done / total)):
            pass
        self.trainer.apply_decay()
        start = self._losses[0]
        end = self._validate()
        if not end < start:
            self._average.finish()
        self._report("%.4f, fine-tuned to %.4f.", start, min(start, end))
        return min(start, end)


def _warming(done: int) -> float:
    return min((done + 1) / _WARM_UP_STEPS, 1)
