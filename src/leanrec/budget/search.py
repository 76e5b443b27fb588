"""The search behind `auto`: change one thing at a time, and keep what lowers the validation loss.

A trial is judged as it will be saved, packed into the budget. Most never get that far: a fit ends
once its learning curve shows that it cannot catch up, and is packed only if it is still ahead.
"""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from leanrec.budget import variants
from leanrec.budget.optimism import optimism, row_costs
from leanrec.budget.plan import Plan, plan, shapes, short, starters
from leanrec.budget.proposals import Proposals
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.joins.keeping import to_fold
from leanrec.dataset.memory import Allowance
from leanrec.errors import BudgetError
from leanrec.features.names import plain
from leanrec.options import TrainOptions
from leanrec.training.fit import Fit
from leanrec.training.staged import Run

_TIE = 0.0005  # of the loss
_WITHIN_REACH = 0.03  # of the loss: what tuning another backbone may gain
_TIGHT = 0.008  # of the loss: if packing costs more, a model with less to pack may do better
_DROPS = 2  # rounds of dropping columns
_L2_STEP = 3
_RATE_STEP = 2.5

_log = logging.getLogger(__name__)


class _Effort(NamedTuple):
    steps: int
    """The most steps in one direction."""
    rows: int
    """On a log over twice as long, the search uses this many rows."""
    thorough: bool


_EFFORTS = {
    "low": _Effort(0, 1_000_000, False),
    "normal": _Effort(3, 8_000_000, False),
    "high": _Effort(5, 32_000_000, True),
}


@dataclass
class Trial:
    """`options` leave nothing open, and `fit` has run as far as was worth it."""

    options: TrainOptions
    plan: Plan
    fit: Fit
    unpacked: float
    number: int
    cost: float
    """What the search lowers: the loss, or 1 less the GAUC."""

    @property
    def loss(self) -> float:
        return self.fit.loss

    @property
    def tight(self) -> bool:
        return self.options.budget is not None and self.loss > self.unpacked * (1 + _TIGHT)


def _named(dataset: Dataset, options: TrainOptions) -> list[str]:
    """The columns that a model must keep, as some option names them."""
    schema = dataset.schema
    groups = (*schema.crosses, *schema.histories, *(options.counter or ()))
    keys = [join.key for join in schema.joins or ()]
    roles = [*options.categorical, *options.numeric, *options.list, *options.columns]
    given = set(map(plain, [*roles, *keys, *(name for group in groups for name in group)]))
    return [name for name in schema.names if plain(name) in given]


class Search:
    """Trials on one dataset. What `given` fixes is never changed."""

    def __init__(self, dataset: Dataset, given: TrainOptions, run: Run) -> None:
        self._dataset = dataset
        self._given = given
        self._run = run
        self._effort = _EFFORTS[given.effort]
        self.raws: list[np.ndarray] = []
        """Each trial's raw outputs, on the validation rows."""
        self.costs: list[np.ndarray] = []
        """And what each of those rows adds to its cost."""

    def trial(self, options: TrainOptions, bar: float = math.inf) -> Trial:
        """Fit the options, unless and until that shows no hope of a cost below `bar`."""
        by_gauc = options.metric == "gauc"
        bar = math.inf if by_gauc else bar  # a learning curve says nothing of that
        dataset = variants.variant(self._dataset, options, variants.counts(self._dataset, options))
        found = plan(dataset, options)
        fit = Fit(dataset, found.recipe, found.budgets, self._run)
        fit.advance(bar)
        unpacked = fit.loss
        while unpacked < bar and fit.advance():
            pass
        self.raws.append(fit.valid_raw())
        self.costs.append(row_costs(dataset.objective, dataset.valid, self.raws[-1]))
        cost = float(self.costs[-1].mean()) if by_gauc else fit.loss
        return Trial(found.settle(options), found, fit, unpacked, len(self.raws) - 1, cost)

    def _better(self, best: Trial, cheaper: bool = False, **changes: Any) -> Trial:
        """`best` with the changes if that wins, and a `cheaper` model wins a tie."""
        bar = best.cost * (1 + _TIE if cheaper else 1 - _TIE)
        try:
            rival = self.trial(best.options.model_copy(update=changes), bar)
        except BudgetError:
            return best
        return rival if rival.cost < bar else best

    def _climb(self, best: Trial, name: str, *factors: float) -> Trial:
        """Multiply an option by the first factor that helps, for as long as it helps."""
        if getattr(self._given, name) is not None:
            return best
        start = best.number
        for factor in factors:
            for _ in range(self._effort.steps):
                before = best.number
                value = short(getattr(best.options, name) * factor)
                best = self._better(best, False, **{name: value})
                if best.number == before:
                    break
            if best.number != start:
                break
        return best

    def _reshape(self, best: Trial) -> Trial:
        """Narrow a model that packs badly. Otherwise, with effort to spare, widen it."""
        if not (best.tight or self._effort.thorough):
            return best
        step = 1 if best.tight else -1
        for _ in range(self._effort.steps):
            ladder = shapes(self._given, best.options.model, self._dataset.objective.outputs)
            before = best.number
            at = ladder.index((best.plan.recipe.dim, best.plan.recipe.hidden)) + step
            if not 0 <= at < len(ladder):
                break
            dim, hidden = ladder[at]
            if len(self._dataset.vocabulary.keys) <= Allowance.of(self._given.memory).ids(dim + 1):
                best = self._better(best, cheaper=step > 0, dim=dim or None, hidden=hidden or None)
            if best.number == before:
                break
        return best

    def _change_features(self, best: Trial) -> Trial:
        given = self._given
        if (given.embedding, given.model) != ("auto", "auto") or self._dataset.catalogue:
            return best
        proposals = Proposals(self._dataset)
        if given.counter is None and (counters := proposals.counters(self.raws[best.number])):
            _log.info("Trying counters of %s.", ", ".join(map(":".join, counters)))
            best = self._better(best, counter=counters)
            if given.budget and best.options.counter and len(counters) > 1:
                best = self._better(best, cheaper=True, counter=counters[:1])
        if given.drop:
            return best
        kept = _named(self._dataset, best.options)
        if best.tight and (redundant := proposals.redundant([*kept, *self._dataset.schema.joined])):
            best = self._without(best, redundant)
        for _ in range(min(self._effort.steps, _DROPS)):
            before = best.number
            if useless := proposals.useless(best.fit.dataset.schema, best.fit.ablations(), kept):
                best = self._without(best, useless)
            if best.number == before:
                break
        return best

    def _without(self, best: Trial, names: tuple[str, ...]) -> Trial:
        _log.info("Trying without %s.", ", ".join(names))
        return self._better(best, cheaper=True, drop=best.options.drop + names)

    def _tune(self, best: Trial) -> Trial:
        factors = [_L2_STEP] if best.tight else [_L2_STEP, 1 / _L2_STEP]
        best = self._climb(best, "l2", *factors)
        if self._given.l2 is not None:
            return best
        if best.plan.recipe.dim:
            best = self._reshape(best)
        if self._effort.thorough:
            best = self._climb(best, "lr", _RATE_STEP, 1 / _RATE_STEP)
        return best

    def finalists(self) -> list[Trial]:
        """The best trial of each backbone that came near the best, the fastest last."""
        first, *others = starters(variants.variant(self._dataset, self._given, {}), self._given)
        found = [self._tune(self._change_features(self.trial(first)))]
        features = {name: getattr(found[0].options, name) for name in ("counter", "drop")}
        for options in others:
            reach = _WITHIN_REACH + 2 / len(self._dataset.valid) ** 0.5  # and what chance may
            bar = min(trial.loss for trial in found) * (1 + reach)
            with suppress(BudgetError):
                if (trial := self.trial(options.model_copy(update=features), bar)).unpacked < bar:
                    found.append(self._tune(trial))
        return found


def search(dataset: Dataset, options: TrainOptions, run: Run) -> Trial:
    """The best trial, with its optimism among its options. A tie goes to the faster backbone."""
    if dataset.joins and options.fold is None:
        fold = to_fold(dataset, options.budget, _named(dataset, options))
        options = options.model_copy(update={"fold": fold})
    rows = _EFFORTS[options.effort].rows
    open_ended = options.model == "auto" or options.l2 is None
    sample = dataset.sample(rows) if open_ended and dataset.rows > 2 * rows else dataset
    searching = Search(sample, options, run)
    finalists = searching.finalists()
    if sample.rows < dataset.rows:
        _log.info("That was on %s rows. Now training on all of them.", f"{sample.rows:,}")
        # The penalty on the summed loss stays as it was.
        factor = 1 if options.l2 is not None else sample.rows / dataset.rows
        chosen = [trial.options for trial in finalists]
        searching = Search(dataset, options, run)
        finalists = []
        for one in chosen:
            bar = min((trial.cost for trial in finalists), default=math.inf) * (1 + _TIE)
            l2 = short((one.l2 or 0) * factor) if factor < 1 else one.l2
            finalists.append(searching.trial(one.model_copy(update={"l2": l2}), bar))
    leader = min(finalists, key=lambda trial: trial.cost)
    rows_lost = searching.costs

    def ties(trial: Trial) -> bool:
        """Whether the validation rows cannot tell it from the leader, by one standard error."""
        gaps = rows_lost[trial.number] - rows_lost[leader.number]
        noise = np.std(gaps) / len(gaps) ** 0.5
        return bool(trial.cost <= leader.cost + max(noise, _TIE * leader.cost))

    best = [trial for trial in finalists if ties(trial)][-1]
    if len(searching.raws) > 1:
        found = optimism(dataset.objective, dataset.valid, searching.raws, rows_lost, best.number)
        best.options = best.options.model_copy(update={"optimism": found})
    return best
