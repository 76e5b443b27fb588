"""The steps of one stage of training, which can stop and go on at any sixteenth step."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.backbones.retriever import RetrieverNetwork
from leanrec.distributed.group import ProcessGroup
from leanrec.nn import Stage
from leanrec.objectives import Objective
from leanrec.progress import progress
from leanrec.training.average import Average
from leanrec.training.checkpoint.stages import State, under, within
from leanrec.training.recipe import Recipe
from leanrec.training.trainer import Trainer

# Validation follows each round: an epoch, a few epochs of a small log, or part of a large one.
_ROUND_ROWS = 2_000_000
_LEAST_PATIENCE = 2  # rounds
_MOST_PATIENCE = 5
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


class Task(Protocol):
    """What is learned: the batches, and how a network is judged."""

    objective: Objective | None
    """None for a network that has a loss of its own."""
    world: ProcessGroup
    rows: int
    """In an epoch, on all the ranks."""
    ids_per_row: int
    most_rounds: int

    def steps_per_epoch(self, size: int) -> int: ...

    def epochs_per_round(self, steps_per_epoch: int) -> int:
        """The epochs between two validations of a small log."""
        ...

    def batches(self, size: int, steps: int, start: int = 0) -> Iterator[Any]:
        """The batches from step `start` up to `steps`."""
        ...

    def validate(self, network: Any) -> float:
        """The validation loss, which is positive. It is infinite if the network has diverged."""
        ...

    def describe(self, *losses: float) -> tuple[str, list[float]]:
        """The name of the figure that users are shown, and its value for each of the losses."""
        ...


class Loop:
    """`pause` is called with the loop wherever its `state` is whole.

    A whole fit gives up once it has no hope of a loss below `bar`. Given `epochs`, it runs that
    many, whatever the validation rows say.
    """

    def __init__(
        self,
        stage: Stage,
        network: Network | RetrieverNetwork,
        loader: Task,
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
        self._rows = loader.rows
        self._per_epoch = loader.steps_per_epoch(recipe.batch_size)
        decay = recipe.l2 * self._rows / self._per_epoch
        homes = {weight: weight.data for weight in network.parameters()}
        self.trainer = Trainer(network, loader.objective, recipe.lr, decay, loader.world)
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

    def names_of(self, weight: torch.Tensor) -> list[str]:
        """The entries of the `state` that have a part for each row of a table."""
        copies = self._average.names_of(weight) if self._average else []
        return [f"trainer/{self.trainer.name_of(weight)}", *(f"average/{one}" for one in copies)]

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
            trainer = self.trainer
            batches = self._loader.batches(self._recipe.batch_size, total, self.done)
            while (batch := trainer.coming or next(batches, None)) is not None:
                # A pause seeds the noise of the batches after it, so none is drawn across one.
                is_early = trainer.looks_ahead and (self.done + 1) % _PAUSES
                trainer.coming = next(batches, None) if is_early else None
                trainer.step(batch, lr_scale(self.done))
                self.done += 1
                advance(round(size))
                yield self.done
                if self.done % _PAUSES == 0 and self.done < total:
                    self._pause(self)

    def _validate(self) -> float:
        return self._loader.validate(self._network)

    def _report(self, form: str, *losses: float) -> None:
        name, figures = self._loader.describe(*losses)
        _log.info("%s (%s): %s " + form, self._stage.name, self._recipe, name, *figures)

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
            -(-per_epoch // parts)
            if parts > 1
            else self._loader.epochs_per_round(per_epoch) * per_epoch
        )
        total = self._fixed_steps or max(self._loader.most_rounds * per_round, 3 * per_epoch)
        # A snapshot reads every weight, so a large table gets fewer of them.
        floats = sum(weight.numel() for weight in self._network.parameters())
        floats = max(self._loader.world.gather(floats))
        per_step = recipe.batch_size * self._loader.ids_per_row * max(recipe.width, 8)
        between = max(min(per_round, total) // _SNAPSHOTS, min(8 * floats // per_step, total // 4))
        return total, self._fixed_steps or per_round, max(between, 1)

    def _should_stop(self) -> bool:
        # A second epoch over a large log starts by getting worse, so a whole one is waited for.
        patience = min(max(-(-self._rows // _ROUND_ROWS), _LEAST_PATIENCE), _MOST_PATIENCE)
        best = min(self._losses)
        before = min(self._losses[:-patience], default=math.inf)
        self.gave_up = best - _HOPE / patience * (before - best) > self._bar
        return self.gave_up or not best < before * (1 - self._stage.least_gain)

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
        self._report(f"%.4f after {self.epochs:.3g} epochs.", min(losses))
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
