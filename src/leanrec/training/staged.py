"""What every fit does: run its methods' stages one after another, or read them from a cache."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from leanrec.distributed.group import ProcessGroup
from leanrec.errors import OptionError
from leanrec.host import paging
from leanrec.nn import Embedder, Method, Site, Stage
from leanrec.storage import container
from leanrec.training.checkpoint.shards import TABLE, KeyedRows
from leanrec.training.checkpoint.stages import StageCache, State, under, within
from leanrec.training.loop import Loop, Task
from leanrec.training.recipe import Recipe
from leanrec.training.warm_start import PULL, Prior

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
    lessons: dict[str, Any] = field(default_factory=dict)
    """What the latest teachers predicted, for the next fit that has the same ones."""


class Part(NamedTuple):
    """One method, and the embedder that it trains."""

    method: Method
    site: Site
    embedder: Embedder


def _all_stages(parts: Sequence[Part], hooks: Any) -> Iterator[Stage]:
    """Each method's stages in turn. A plain first stage is run once for them all."""
    runs = [method.stages(embedder, site, hooks) for method, site, embedder in parts]
    firsts = [next(stages) for stages in runs]
    yield from [first for first in firsts if first.kind == "fit"][:1]
    for first, stages in zip(firsts, runs, strict=True):
        if first.kind != "fit":
            yield first
        yield from stages


def _load(network: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """`load_state_dict`, with paged tables copied by blocks."""
    for name, own in network.state_dict().items():
        if paging.is_paged(own):
            paging.copy_into(own, weights[name])
            weights[name] = own
    network.load_state_dict(weights)


class StagedFit:
    """A network in training. `budgets` are the bytes that each of its embedders may take.

    It follows from its arguments alone, so a stage that the stage cache holds is read and not run.
    A subclass builds `network` and `_parts`, and says what each stage trains on.
    """

    network: Any
    _parts: list[Part]

    def __init__(
        self, recipe: Recipe, budgets: Sequence[int] | None, run: Run, world: ProcessGroup
    ) -> None:
        self.recipe = recipe
        self.run = run
        self.loss = math.inf
        self.prior: Prior | None = None
        self.epochs: dict[str, float] = {}
        """After how many epochs each whole fit was at its best, by its stage's name."""
        self.was_gaining = False
        """Whether the last whole fit was at its best when it stopped."""
        self.random = np.random.default_rng(0)
        self._world = world
        self._replaying = True
        self._budgets = budgets
        self._stage = 0
        self._fitted = False
        self._rows: KeyedRows | None = None
        """Those of the present stage's table, if a checkpoint is to hold them by their keys."""

    def _hooks(self) -> Any:
        """The `TrainerHooks` that its methods get."""
        raise NotImplementedError

    def _key(self, stage: Stage) -> str:
        """All that the stage's result depends on."""
        raise NotImplementedError

    def _begin(self) -> None:
        """Set the weights from which the first whole fit starts."""
        raise NotImplementedError

    def _agree(self, first: bool) -> None:
        """Give every rank the weights of rank 0, as a graph of items comes from one's histories."""
        self.network.load_state_dict(self._world.broadcast(self.network.state_dict()))

    def _task(self, first: bool) -> tuple[Task, Recipe]:
        """What the stage trains on, and at which rates. `first` marks the first whole fit."""
        raise NotImplementedError

    def _end(self, first: bool, fisher: torch.Tensor) -> None:
        """After a stage, given each row's squared gradients in an epoch of it."""
        raise NotImplementedError

    def _run_linear(self, stage: Stage) -> None:
        raise NotImplementedError

    @property
    def seed(self) -> list[int]:
        """That of the present stage."""
        return [self.run.seed, self._stage]

    def _coming_stages(self) -> Iterator[Stage]:
        return _all_stages(self._parts, self._hooks())

    @cached_property
    def _stages(self) -> Iterator[Stage]:
        return self._coming_stages()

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

    def _run_stage(self, stage: Stage, bar: float) -> None:
        first = stage.kind == "fit" and not self._fitted
        self._fitted |= first
        if first:
            self._begin()
        network = self.network.to(self.run.device).train()
        key = self._key(stage)
        if stage.kind == "finetune":  # its weights suit one way of packing rows
            key += f" in format {container.VERSION}"
        if self._world.size > 1:
            self._agree(first)
        task, recipe = self._task(first)
        state = self._recalled(stage, key, bar)
        if state:
            _load(network, within("network", state))
        if not state or "loss" not in state["notes"]:
            state = self._loop(stage, task, recipe, bar, key, state)
        self.loss = state["notes"]["loss"]
        if "epochs" in state["notes"]:
            self.epochs[stage.name] = state["notes"]["epochs"]
            self.was_gaining = state["notes"].get("was_gaining", False)
        if math.isinf(self.loss):
            raise OptionError(f"Training diverged with --lr {self.recipe.lr:g}. Give a lower one.")
        self._rows = None
        self._end(first, torch.as_tensor(state["evidence"]))

    def _recalled(self, stage: Stage, key: str, bar: float) -> State | None:
        """What the stage cache holds of the stage, if it follows from the stages before."""
        if not self._replaying:
            return None
        stored = self.run.stage_cache.load(key) or {}
        notes = self._world.broadcast(stored.get("notes", {}))
        lacks_length = stage.kind in _WHOLE_FITS and "loss" in notes and "epochs" not in notes
        is_of_use = notes and not lacks_length and notes.get("gave_up_at", math.inf) >= bar
        state = self._own_part(stored) if is_of_use else None
        if is_of_use and not state:
            _log.info("The checkpoint's table has other IDs than fit now, so it is trained anew.")
        self._replaying = state is not None
        return state

    def _own_part(self, stored: State) -> State | None:
        """This rank's part of the state that rank 0 has read."""
        rows = self._rows
        if rows and rows.shards.size > 1:
            return rows.dealt(stored)
        return self._world.broadcast(rows.dealt(stored) if rows and stored else stored)

    def _save(self, key: str, state: State, loop: Loop | None = None) -> None:
        """Store the network with the state of an unfinished `loop`, or with the stage's result."""
        start = time.monotonic()
        state = under("network", self.network.state_dict()) | state
        if rows := self._rows:
            by_row = loop.names_of(rows.weight) if loop else ["evidence"]
            state = rows.collected(state, [f"network/{TABLE}", *by_row])
        self.run.stage_cache.save(key, state, start)

    def _loop(
        self, stage: Stage, task: Task, recipe: Recipe, bar: float, key: str, start: State | None
    ) -> State:
        """Run the stage from `start`, and give its result as the stage cache now has it."""
        stage_cache = self.run.stage_cache
        keeps = self._world.broadcast(stage_cache.keeps)

        def pause(loop: Loop) -> None:
            if keeps and self._world.broadcast(stage_cache.due):
                self._save(key, loop.state(), loop)
            self._reseed(3, self._world.rank, loop.done)

        epochs = self.run.epochs.get(stage.name)
        loop = Loop(stage, self.network, task, recipe, bar, pause, epochs)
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
            notes["was_gaining"] = loop.best_epochs == loop.epochs
        state = {"evidence": loop.trainer.squares / max(loop.epochs, 1), "notes": notes}
        if keeps:
            self._save(key, state)
        return state
