"""A fit that goes on from the labels to the mean prediction of several larger models.

That mean is more accurate than any one of them, and far less noisy than a label, so a small model
learns more from it. The teachers are trained one at a time, and none is saved.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.nn import Stage
from leanrec.training.fit import Fit
from leanrec.training.loader import Loader
from leanrec.training.recipe import Recipe
from leanrec.training.staged import Run

_L2_SHARE = 0.1  # of the recipe's: there is little noise left to keep out
_LEAST_GAIN = 0.0003  # and a longer fit does not overfit

_log = logging.getLogger(__name__)


class _Lesson(NamedTuple):
    targets: list[np.ndarray]
    """The teachers' mean prediction, for each shard of rows."""
    epochs: dict[str, float]
    """As a fit's, with the teacher before each stage's name."""


def _taught(dataset: Dataset, teachers: Sequence[Recipe], run: Run) -> _Lesson:
    """Where the run has settled a teacher's length, it trains for that long.

    One whose interactions never got started has gained little on a constant, and counts for little.
    """
    objective = dataset.objective
    valid = dataset.valid
    usual = objective.shaped(np.tile(objective.baseline(dataset.mean_targets), (len(valid), 1)))
    constant = objective.mean_loss(valid.labels, usual, valid.weights)
    total = 0.0
    targets: list[Any] = [0] * len(dataset.train.sizes)
    epochs: dict[str, float] = {}
    for number, recipe in enumerate(teachers, 1):
        _log.info("Teacher %d of %d.", number, len(teachers))
        name = f"Teacher {number}: "
        settled = {key.removeprefix(name): n for key, n in run.epochs.items() if name in key}
        seed = int(np.random.default_rng([run.seed, number]).integers(2**62))
        fit = Fit(dataset, recipe, None, replace(run, seed=seed, keep_prior=False, epochs=settled))
        fit.advance()
        weight = max(1 - fit.loss / constant, 1e-3) ** 2
        total += weight
        pairs = zip(targets, fit.predictions(), strict=True)
        targets = [mean + (own - mean) * (weight / total) for mean, own in pairs]
        epochs |= {name + stage: n for stage, n in fit.epochs.items()}
        del fit  # before the next one's table is made
    return _Lesson(targets, epochs)


class DistilledFit(Fit):
    """Its first `advance` covers its own fit to the labels, the `teachers`' and the distilling."""

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        budgets: Sequence[int] | None,
        run: Run,
        teachers: Sequence[Recipe],
    ) -> None:
        super().__init__(dataset, recipe, budgets, run)
        self._teachers = teachers

    def advance(self, bar: float = math.inf) -> bool:
        if not self._fitted:
            super().advance()
        return super().advance(bar)

    def _coming_stages(self) -> Iterator[Stage]:
        stages = super()._coming_stages()
        for stage in stages:
            yield stage
            if stage.kind == "fit":
                break
        lesson = self._lesson()
        self.soft_labels = self.dataset, lesson.targets
        self.epochs |= lesson.epochs
        yield Stage("Distilling", least_gain=_LEAST_GAIN)
        if self.prior:  # an update goes on from here, and is as sure as the labels made it
            self._keep_prior(self.prior.fisher)
        yield from stages

    def _lesson(self) -> _Lesson:
        lessons = self.run.lessons
        dataset = self.dataset
        counter_bytes = len(dataset.counters.encoded) if dataset.counters else None
        key = repr((self._teachers, dataset.schema, dataset.rows, counter_bytes))
        if key not in lessons:
            lessons.clear()
            lessons[key] = _taught(dataset, self._teachers, self.run)
        return lessons[key]

    def _key(self, stage: Stage) -> str:
        key = super()._key(stage)
        return f"teachers {len(self._teachers)} {key}" if self.soft_labels else key

    def _task(self, first: bool) -> tuple[Loader, Recipe]:
        loader, recipe = super()._task(first)
        if self.soft_labels:
            recipe = recipe.model_copy(update={"l2": recipe.l2 * _L2_SHARE})
        return loader, recipe
