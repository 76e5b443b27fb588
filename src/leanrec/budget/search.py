"""The search behind `auto`: change one thing at a time, and keep what lowers the validation loss.

`Search` has a method for each kind of change. `finalists` gives their order.
"""

import logging
import math
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leanrec.budget import crosses, variants
from leanrec.budget.optimism import optimism
from leanrec.budget.plan import USUAL_DIM, shapes, short, starters
from leanrec.budget.proposals import Proposals
from leanrec.budget.screening import idle_columns, telling_columns
from leanrec.budget.trials import TIE, TIGHT, Trial, Trials
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.joins.keeping import to_fold
from leanrec.dataset.memory import Allowance
from leanrec.errors import BudgetError
from leanrec.features.names import plain
from leanrec.options import TrainOptions
from leanrec.training.staged import Run

_WITHIN_REACH = 0.03  # of the loss: what tuning another backbone may gain
_NEAR = 0.01  # of the loss: what other features, shapes and rates may gain
_FEW_CELLS = 3_000_000  # of a log on which a few more fits cost little
_FEW_EPOCHS = 6
_LONGER = 3
_LEAST_MORE_EPOCHS = 12
_DROPOUT = 0.1
_TEACHERS = 4
_TAUGHT_ROWS = 1_000_000  # on more, a fit has little noise to average, and four take long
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


def _named(dataset: Dataset, options: TrainOptions) -> list[str]:
    """The columns that a model must keep, as some option names them."""
    schema = dataset.schema
    groups = (*schema.crosses, *options.crossed, *schema.histories, *(options.counter or ()))
    keys = [join.key for join in schema.joins or ()]
    roles = [*options.categorical, *options.numeric, *options.list, *options.columns]
    given = set(map(plain, [*roles, *keys, *(name for group in groups for name in group)]))
    return [name for name in schema.names if plain(name) in given]


def _is_open_ended(options: TrainOptions) -> bool:
    return options.model == "auto" or options.l2 is None


class Search:
    """Trials on one dataset. What `given` fixes is never changed."""

    def __init__(
        self, dataset: Dataset, given: TrainOptions, run: Run, may_skip_packing: bool
    ) -> None:
        self._dataset = dataset
        self._given = given
        self._effort = _EFFORTS[given.effort]
        is_auto = (given.embedding, given.model) == ("auto", "auto")
        self._changes_features = is_auto and not dataset.catalogue
        cells = dataset.rows * (len(dataset.schema.fields) - len(given.fold or ()))
        self._is_cheap = bool(self._effort.steps) and cells < _FEW_CELLS
        self._is_tiny = cells < _FEW_CELLS / 4 and not dataset.catalogue
        self.trials = Trials(dataset, run, may_skip_packing)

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

    def _climb(self, best: Trial, name: str, *factors: float) -> Trial:
        """Multiply an option by the first factor that helps, for as long as it helps."""
        if getattr(self._given, name) is not None:
            return best
        start = best.number
        for factor in factors:
            for _ in range(self._effort.steps):
                before = best.number
                value = short(getattr(best.options, name) * factor)
                best = self.trials.better(best, False, **{name: value})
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
                best = self.trials.better(
                    best, cheaper=step > 0, dim=dim or None, hidden=hidden or None
                )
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
        elif not self.trials.packs_all and best.plan.recipe.dim < USUAL_DIM:
            best = self._reshaped(best, -2, min(steps, 1))
        elif not self.trials.packs_all and self._is_cheap:
            return self._reshaped(best, 3, min(steps, 1))
        return (
            self._reshaped(best, 3, 1) if self._effort.thorough and best.number == before else best
        )

    def _add_counters(self, best: Trial) -> Trial:
        given = self._given
        raw = self.trials.raws[best.number]
        if given.counter is None and (counters := self._proposals.counters(raw)):
            _log.info("Trying counters of %s.", ", ".join(map(":".join, counters)))
            best = self.trials.better(best, counter=counters)
            if given.budget and len(counters) > 1:  # one whole counter may beat parts of several
                best = self.trials.better(best, bool(best.options.counter), counter=counters[:1])
        return best

    def _without(self, best: Trial, names: tuple[str, ...], flattery: float = 0) -> Trial:
        if not names or self._given.drop:
            return best
        _log.info("Trying without %s.", ", ".join(names))
        dropped = best.options.drop + names
        self.trials.flattery[dropped] = self.trials.flattery.get(best.options.drop, 0) + flattery
        return self.trials.better(best, cheaper=True, drop=dropped)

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
            best = self.trials.better(best, crossed=pairs)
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
        found = self.trials.better(best, lr=short(rate * factor))
        if found is best and is_hasty and self._is_tiny and best.plan.recipe.hidden:
            # Its noise may be what regularises.
            return self.trials.better(best, lr=short(rate / factor))
        return found

    def _without_pairs(self, best: Trial) -> Trial:
        """On few rows, DeepFM's pairwise sum can add more noise than its tower lacks."""
        may_change = self._given.model == "auto" and best.options.model == "deepfm"
        if not (may_change and self._is_tiny and self._is_cheap):
            return best
        return self.trials.better(best, model="wide-deep")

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
        loosened = self.trials.better(best, l2=l2, counter=self._given.counter or ())
        return best if loosened is best else self._tune(loosened)

    def _lengthen(self, best: Trial) -> Trial:
        """A fit that was still gaining may go on doing so, and with dropout so may any tower."""
        if not self._is_cheap or self._given.epochs is not None:
            return best
        epochs = math.ceil(_LONGER * max(best.fit.epochs.values(), default=1))
        if best.plan.recipe.hidden and self._is_tiny and self._given.dropout is None:
            longer = self.trials.better(best, epochs=epochs + _LEAST_MORE_EPOCHS, dropout=_DROPOUT)
            if longer is not best:
                return longer
        return self.trials.better(best, epochs=epochs) if best.fit.was_gaining else best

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

    def distil(self, best: Trial) -> Trial:
        """`best`, having learned from teachers. A narrower model may then do as well."""
        if teachers := self._given.teachers:
            best = self.trials.run(best.options.model_copy(update={"teachers": teachers}))
        elif teachers is None and self._may_distil(best):
            best = self.trials.better(best, teachers=_TEACHERS)
        is_open = best.options.teachers and self._given.l2 is None and best.plan.recipe.dim
        return self._reshaped(best, 1, self._effort.steps) if is_open and best.tight else best

    def _may_distil(self, best: Trial) -> bool:
        """Teachers have much to teach only where a linear model is far behind."""
        dataset = self._dataset
        linear = min(self.trials.linear_losses, default=0)
        is_ahead = self._changes_features and best.unpacked * (1 + _WITHIN_REACH) < linear
        is_open = self._effort.steps and self._given.l2 is None and dataset.rows < _TAUGHT_ROWS
        width = max(best.plan.recipe.dim, USUAL_DIM) + 1
        has_room = Allowance.of(self._given.memory).holds(dataset.most_codes, width, tables=2)
        return bool(is_ahead and is_open and has_room)

    def finalists(self) -> list[Trial]:
        """The best trial of each backbone that came near the best, the fastest last."""
        given = self._given.model_copy(update={"drop": self._given.drop or self._idle})
        if _is_open_ended(given):  # only the winner is distilled
            given = given.model_copy(update={"teachers": None})
        options, *others = starters(variants.variant(self._dataset, given, {}), given)
        first = self.trials.run(options)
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
                trial = self.trials.run(options.model_copy(update=features), bar)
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
    open_ended = _is_open_ended(options)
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
            bar = min((trial.cost for trial in finalists), default=math.inf) * (1 + TIE)
            l2 = short((one.l2 or 0) * factor) if factor < 1 else one.l2
            finalists.append(searching.trials.run(one.model_copy(update={"l2": l2}), bar))
    leader = min(finalists, key=lambda trial: trial.cost)
    rows_lost = searching.trials.costs

    def ties(trial: Trial) -> bool:
        """Whether the validation rows cannot tell it from the leader, by one standard error."""
        gaps = rows_lost[trial.number] - rows_lost[leader.number]
        noise = np.std(gaps) / len(gaps) ** 0.5
        return bool(trial.cost <= leader.cost + max(noise, TIE * leader.cost))

    best = [trial for trial in finalists if ties(trial)][-1]
    judged = best.loss
    while best.fit.advance():
        pass
    if may_skip_packing and options.budget and best.loss > judged * (1 + TIGHT / 2):
        _log.info("The budget binds after all. Searching again, and packing each model.")
        finalists.clear()
        return search(dataset, options, run, may_skip_packing=False)
    if open_ended:
        finalists.clear()
        best = searching.distil(best)
    if len(raws := searching.trials.raws) > 1:
        found = optimism(dataset.objective, dataset.valid, raws, rows_lost, best.number)
        best.options = best.options.model_copy(update={"optimism": found})
    return best
