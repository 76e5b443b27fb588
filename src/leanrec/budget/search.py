"""The search behind `auto`: change one thing at a time, and keep what lowers the validation loss.

A trial is judged as it will be saved, packed into the budget. Most never get that far: a fit ends
once its learning curve shows that it cannot catch up, and is packed only if it is still ahead.
If the first one packs at no cost, only the winner is packed after it.
"""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from leanrec.budget import crosses, variants
from leanrec.budget.optimism import optimism, row_costs
from leanrec.budget.plan import USUAL_DIM, Plan, plan, shapes, short, starters
from leanrec.budget.proposals import Proposals
from leanrec.budget.screening import idle_columns, telling_columns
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
_LOOSE = 0.001  # of the loss: if packing costs less, the budget does not bind
_NEAR = 0.01  # of the loss: what other features, shapes and rates may gain
_FEW_CELLS = 3_000_000  # of a log on which a few more fits cost little
_FEW_EPOCHS = 6
_LONGER = 3
_LEAST_MORE_EPOCHS = 12
_DROPOUT = 0.1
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
    """What the search lowers: 1 less the GAUC, or the loss without what flatters it."""

    @property
    def loss(self) -> float:
        return self.fit.loss

    @property
    def tight(self) -> bool:
        return self.options.budget is not None and self.loss > self.unpacked * (1 + _TIGHT)


def _named(dataset: Dataset, options: TrainOptions) -> list[str]:
    """The columns that a model must keep, as some option names them."""
    schema = dataset.schema
    groups = (*schema.crosses, *options.crossed, *schema.histories, *(options.counter or ()))
    keys = [join.key for join in schema.joins or ()]
    roles = [*options.categorical, *options.numeric, *options.list, *options.columns]
    given = set(map(plain, [*roles, *keys, *(name for group in groups for name in group)]))
    return [name for name in schema.names if plain(name) in given]


class Search:
    """Trials on one dataset. What `given` fixes is never changed."""

    def __init__(
        self, dataset: Dataset, given: TrainOptions, run: Run, may_skip_packing: bool
    ) -> None:
        self._dataset = dataset
        self._given = given
        self._run = run
        self._effort = _EFFORTS[given.effort]
        is_auto = (given.embedding, given.model) == ("auto", "auto")
        self._changes_features = is_auto and not dataset.catalogue
        cells = dataset.rows * (len(dataset.schema.fields) - len(given.fold or ()))
        self._is_cheap = bool(self._effort.steps) and cells < _FEW_CELLS
        self._is_tiny = cells < _FEW_CELLS / 4 and not dataset.catalogue
        self._may_skip_packing = may_skip_packing
        self._packs_all = True
        self._flattery: dict[tuple[str, ...], float] = {}
        self.raws: list[np.ndarray] = []
        """Each trial's raw outputs, on the validation rows."""
        self.costs: list[np.ndarray] = []
        """And what each of those rows adds to its cost."""

    @cached_property
    def _proposals(self) -> Proposals:
        return Proposals(self._dataset.without(self._idle))

    @cached_property
    def _telling(self) -> tuple[str, ...]:
        return telling_columns(self._dataset) if self._effort.steps else ()

    @cached_property
    def _idle(self) -> tuple[str, ...]:
        if self._given.drop or not self._changes_features:
            return ()
        kept = [*_named(self._dataset, self._given), *self._dataset.schema.joined]
        if names := idle_columns(self._dataset, kept):
            _log.info("Leaving out %s columns that say nothing of the label.", f"{len(names):,}")
        return names

    def trial(self, options: TrainOptions, bar: float = math.inf) -> Trial:
        """Fit the options, unless and until that shows no hope of a cost below `bar`."""
        by_gauc = options.metric == "gauc"
        flattery = self._flattery.get(options.drop, 0)
        bar = math.inf if by_gauc else bar - flattery  # a learning curve says nothing of a GAUC
        dataset = variants.variant(self._dataset, options, variants.counts(self._dataset, options))
        found = plan(dataset, options)
        fit = Fit(dataset, found.recipe, found.budgets, self._run)
        fit.advance(bar)
        unpacked = fit.loss
        is_adaptive = found.recipe.embedding == "adaptive" and not found.recipe.columns
        while unpacked < bar and (self._packs_all or not is_adaptive) and fit.advance():
            pass
        if self._may_skip_packing and not self.raws and is_adaptive:
            self._packs_all = fit.loss > unpacked * (1 + _LOOSE)
        self.raws.append(fit.valid_raw())
        self.costs.append(row_costs(dataset.objective, dataset.valid, self.raws[-1]))
        cost = float(self.costs[-1].mean()) if by_gauc else fit.loss + flattery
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

    def _reshaped(self, best: Trial, step: int, most: int) -> Trial:
        """Go `step` shapes at a time towards the narrower ones, for as long as that helps."""
        ladder = shapes(self._given, best.options.model, self._dataset.objective.outputs)
        for _ in range(most):
            before = best.number
            at = ladder.index((best.plan.recipe.dim, best.plan.recipe.hidden)) + step
            if not 0 <= at < len(ladder):
                break
            dim, hidden = ladder[at]
            if Allowance.of(self._given.memory).holds(self._dataset.most_codes, dim + 1):
                best = self._better(best, cheaper=step > 0, dim=dim or None, hidden=hidden or None)
            if best.number == before:
                break
        return best

    def _reshape(self, best: Trial) -> Trial:
        """Narrow a model that packs badly. With bytes to spare, either way may be better."""
        steps = self._effort.steps
        if best.tight:
            return self._reshaped(best, 1, steps)
        before = best.number
        if self._effort.thorough:
            best = self._reshaped(best, -1, steps)
        elif not self._packs_all and best.plan.recipe.dim < USUAL_DIM:
            best = self._reshaped(best, -2, min(steps, 1))
        elif not self._packs_all and self._is_cheap:
            return self._reshaped(best, 3, min(steps, 1))
        return (
            self._reshaped(best, 3, 1) if self._effort.thorough and best.number == before else best
        )

    def _add_counters(self, best: Trial) -> Trial:
        given = self._given
        if given.counter is None and (counters := self._proposals.counters(self.raws[best.number])):
            _log.info("Trying counters of %s.", ", ".join(map(":".join, counters)))
            best = self._better(best, counter=counters)
            if given.budget and len(counters) > 1:  # one whole counter may beat parts of several
                best = self._better(best, bool(best.options.counter), counter=counters[:1])
        return best

    def _without(self, best: Trial, names: tuple[str, ...], flattery: float = 0) -> Trial:
        if not names or self._given.drop:
            return best
        _log.info("Trying without %s.", ", ".join(names))
        dropped = best.options.drop + names
        self._flattery[dropped] = self._flattery.get(best.options.drop, 0) + flattery
        return self._better(best, cheaper=True, drop=dropped)

    def _drop_redundant(self, best: Trial) -> Trial:
        kept = [*_named(self._dataset, best.options), *self._dataset.schema.joined]
        return self._without(best, self._proposals.redundant(kept)) if best.tight else best

    def _drop_useless(self, best: Trial) -> Trial:
        kept = [*_named(self._dataset, best.options), *self._telling]
        for _ in range(min(self._effort.steps, _DROPS)):
            before = best.number
            schema = best.fit.dataset.schema
            useless = self._proposals.useless(schema, best.fit.ablations(), kept)
            if useless.flattery < _WITHIN_REACH * best.loss:
                best = self._without(best, *useless)
            if best.number == before:
                break
        return best

    def _add_crosses(self, best: Trial) -> Trial:
        if self._given.crossed or best.tight or not self._effort.steps:  # their keys are costly
            return best
        if pairs := crosses.propose(best.fit, np.abs(best.fit.ablations()).sum(1)):
            _log.info("Trying crosses of %s.", ", ".join(map(":".join, pairs)))
            best = self._better(best, crossed=pairs)
        return best

    def _change_rate(self, best: Trial) -> Trial:
        """A fit that was at its best after a few epochs may be too noisy, and another too slow."""
        if self._effort.thorough:
            return self._climb(best, "lr", _RATE_STEP, 1 / _RATE_STEP)
        if not self._is_cheap or (self._given.lr, self._given.epochs) != (None, None):
            return best
        is_hasty = max(best.fit.epochs.values(), default=math.inf) <= _FEW_EPOCHS
        if not (is_hasty or best.plan.recipe.hidden):
            return best
        factor = 1 / _RATE_STEP if is_hasty else _RATE_STEP
        rate = best.options.lr or 0
        found = self._better(best, lr=short(rate * factor))
        if found is best and is_hasty and self._is_tiny and best.plan.recipe.hidden:
            return self._better(best, lr=short(rate / factor))  # its noise may be what regularises
        return found

    def _without_pairs(self, best: Trial) -> Trial:
        """On few rows, DeepFM's pairwise sum can add more noise than its tower lacks."""
        may_change = self._given.model == "auto" and best.options.model == "deepfm"
        if not (may_change and self._is_tiny and self._is_cheap):
            return best
        return self._better(best, model="wide-deep")

    def _loosen(self, best: Trial, first_l2: float) -> Trial:
        """Vectors grow only if their gradient outweighs the penalty, so a search may see nothing.

        For a backbone that has found no more than a linear one, try a far weaker penalty.
        """
        l2 = short(first_l2 / _L2_STEP**2)
        if (
            not self._is_cheap
            or self._given.l2 is not None
            or (best.options.l2 or 0) <= first_l2 / 2
        ):
            return best
        loosened = self._better(best, l2=l2, counter=self._given.counter or ())
        return best if loosened is best else self._tune(loosened)

    def _lengthen(self, best: Trial) -> Trial:
        """A fit that was still gaining may go on doing so, and with dropout so may any tower."""
        if not self._is_cheap or self._given.epochs is not None:
            return best
        epochs = math.ceil(_LONGER * max(best.fit.epochs.values(), default=1))
        if best.plan.recipe.hidden and self._is_tiny and self._given.dropout is None:
            longer = self._better(best, epochs=epochs + _LEAST_MORE_EPOCHS, dropout=_DROPOUT)
            if longer is not best:
                return longer
        return self._better(best, epochs=epochs) if best.fit.was_gaining else best

    def _tune(self, best: Trial) -> Trial:
        factors = [_L2_STEP] if best.tight else [_L2_STEP, 1 / _L2_STEP]
        return self._climb(best, "l2", *factors)

    def _refine(self, best: Trial) -> Trial:
        """What is worth trying only on a backbone that may win."""
        if self._changes_features:
            before = best.cost
            best = self._add_crosses(self._drop_useless(best))
            if best.cost < before * (1 - _NEAR):
                best = self._tune(best)
        if self._given.l2 is not None:
            return best
        if best.plan.recipe.dim:
            best = self._reshape(best)
        return self._lengthen(self._change_rate(self._without_pairs(best)))

    def finalists(self) -> list[Trial]:
        """The best trial of each backbone that came near the best, the fastest last."""
        given = self._given.model_copy(update={"drop": self._given.drop or self._idle})
        options, *others = starters(variants.variant(self._dataset, given, {}), given)
        first = self.trial(options)
        first_l2 = first.plan.recipe.l2
        if self._changes_features:
            first = self._drop_redundant(self._add_counters(first))
        found = [self._tune(first)]
        del first
        features = {name: getattr(found[0].options, name) for name in ("counter", "drop")}
        chance = 2 / len(self._dataset.valid) ** 0.5
        for options in others:
            bar = min(trial.cost for trial in found) * (1 + _WITHIN_REACH + chance)
            with suppress(BudgetError):
                trial = self.trial(options.model_copy(update=features), bar)
                if (trial.cost if options.metric == "gauc" else trial.unpacked) < bar:
                    found.append(self._tune(trial))
                del trial
        if len(found) > 1 and found[0].cost > found[-1].cost * (1 - _NEAR):
            found[0] = self._loosen(found[0], first_l2)
        for at in sorted(range(len(found)), key=lambda at: found[at].cost):
            is_near = found[at].cost < min(trial.cost for trial in found) * (1 + _NEAR + chance / 2)
            if is_near or (found[at].tight and found[at].unpacked < min(one.loss for one in found)):
                found[at] = self._refine(found[at])
        return found


def search(
    dataset: Dataset, options: TrainOptions, run: Run, may_skip_packing: bool = True
) -> Trial:
    """The best trial, with its optimism among its options. A tie goes to the faster backbone."""
    if dataset.joins and options.fold is None:
        fold = to_fold(dataset, options.budget, _named(dataset, options))
        options = options.model_copy(update={"fold": fold})
    rows = _EFFORTS[options.effort].rows
    open_ended = options.model == "auto" or options.l2 is None
    sample = dataset.sample(rows) if open_ended and dataset.rows > 2 * rows else dataset
    searching = Search(sample, options, run, may_skip_packing and sample is dataset)
    finalists = searching.finalists()
    if sample.rows < dataset.rows:
        _log.info("That was on %s rows. Now training on all of them.", f"{sample.rows:,}")
        # The penalty on the summed loss stays as it was.
        factor = 1 if options.l2 is not None else sample.rows / dataset.rows
        chosen = [trial.options for trial in finalists]
        searching = Search(dataset, options, run, may_skip_packing=False)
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
    judged = best.loss
    while best.fit.advance():
        pass
    if may_skip_packing and options.budget and best.loss > judged * (1 + _TIGHT / 2):
        _log.info("The budget binds after all. Searching again, and packing each model.")
        finalists.clear()
        return search(dataset, options, run, may_skip_packing=False)
    if len(searching.raws) > 1:
        found = optimism(dataset.objective, dataset.valid, searching.raws, rows_lost, best.number)
        best.options = best.options.model_copy(update={"optimism": found})
    return best
