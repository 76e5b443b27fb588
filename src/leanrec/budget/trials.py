"""Fitting one choice of options, and judging it against another.

A trial is judged as it will be saved, packed into the budget. Most never get that far: a fit ends
once its learning curve shows that it cannot catch up, and is packed only if it is still ahead.
If the first one packs at no cost, only the winner is packed after it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from leanrec.budget import variants
from leanrec.budget.optimism import row_costs
from leanrec.budget.plan import Plan, plan
from leanrec.dataset.dataset import Dataset
from leanrec.errors import BudgetError
from leanrec.options import TrainOptions
from leanrec.training.fit import Fit
from leanrec.training.staged import Run

TIE = 0.0005  # of the loss
TIGHT = 0.008  # of the loss: if packing costs more, a model with less to pack may do better
_LOOSE = 0.001  # of the loss: if packing costs less, the budget does not bind


@dataclass
class Trial:
    """`options` leave nothing open, and `fit` has run as far as was worth it."""

    options: TrainOptions
    plan: Plan
    fit: Fit
    unpacked: float
    number: int
    cost: float
    """What the search lowers: 1 less the GAUC, or the loss without what flatters it."""

    @property
    def loss(self) -> float:
        return self.fit.loss

    @property
    def tight(self) -> bool:
        return self.options.budget is not None and self.loss > self.unpacked * (1 + TIGHT)


class Trials:
    """Those on one dataset, and what is remembered of each once its fit has been let go."""

    def __init__(self, dataset: Dataset, run: Run, may_skip_packing: bool) -> None:
        self._dataset = dataset
        self._run = run
        self._may_skip_packing = may_skip_packing
        self.packs_all = True
        self.flattery: dict[tuple[str, ...], float] = {}
        """For the columns that a trial drops: how much choosing them has lowered its loss."""
        self.raws: list[np.ndarray] = []
        """Each trial's raw outputs, on the validation rows."""
        self.costs: list[np.ndarray] = []
        """And what each of those rows adds to its cost."""
        self.linear_losses: list[float] = []
        """Those of the trials with no vectors, before packing."""

    def run(self, options: TrainOptions, bar: float = math.inf) -> Trial:
        """Fit the options, unless and until that shows no hope of a cost below `bar`."""
        by_gauc = options.metric == "gauc"
        flattery = self.flattery.get(options.drop, 0)
        bar = math.inf if by_gauc else bar - flattery  # a learning curve says nothing of a GAUC
        dataset = variants.variant(self._dataset, options, variants.counts(self._dataset, options))
        found = plan(dataset, options)
        fit = found.fit(dataset, self._run)
        fit.advance(bar)
        unpacked = fit.loss
        if found.recipe.model == "lr":
            self.linear_losses.append(unpacked)
        is_adaptive = found.recipe.embedding == "adaptive" and not found.recipe.columns
        while unpacked < bar and (self.packs_all or not is_adaptive) and fit.advance():
            pass
        if self._may_skip_packing and not self.raws and is_adaptive:
            self.packs_all = fit.loss > unpacked * (1 + _LOOSE)
        self.raws.append(fit.valid_raw())
        self.costs.append(row_costs(dataset.objective, dataset.valid, self.raws[-1]))
        cost = float(self.costs[-1].mean()) if by_gauc else fit.loss + flattery
        return Trial(found.settle(options), found, fit, unpacked, len(self.raws) - 1, cost)

    def better(self, best: Trial, cheaper: bool = False, **changes: Any) -> Trial:
        """`best` with the changes if that wins, and a `cheaper` model wins a tie."""
        bar = best.cost * (1 + TIE if cheaper else 1 - TIE)
        try:
            rival = self.run(best.options.model_copy(update=changes), bar)
        except BudgetError:
            return best
        return rival if rival.cost < bar else best
