"""Choosing a retriever: the shapes that fit a budget, and the search among them.

A trial is judged as it will be saved, by how it ranks the held-out events among all the items.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leanrec.budget.plan import methods, short
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.errors import BudgetError, OptionError
from leanrec.modelfile.encoder import RETRIEVER
from leanrec.options import TrainOptions
from leanrec.runtime.recommending.ranking import Popular
from leanrec.storage.packed import Bits
from leanrec.training.recipe import Recipe
from leanrec.training.retrieval.fit import FEW_EPOCHS, RetrieverFit, item_site
from leanrec.training.retrieval.sampler import ranking_loss
from leanrec.training.retrieval.serialize import fixed_bytes, least_user_bytes, most_users
from leanrec.training.staged import Run

_DIMS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2)
_BITS_PER_WEIGHT = 2.2  # below this, a narrower table does better
_DENSE_SHARE = 0.3  # of the bytes beside the catalogue
_TOWER_EVENTS = 250_000  # with fewer, the search starts without a tower
_USER_WORTH = 0.8  # the bytes of a user's query, beside an item's vector
_MOST_USERS_SHARE = 0.5
_RATE = 0.0025
_SET_RATE = 0.0015
_WIDEST = 128  # to start from. A set takes one query and not one for each event, so twice this.
_TRENDS = 1.05  # how much better recent popularity must rank, for a fit to try it
_TIE = 0.003  # of the loss

_log = logging.getLogger(__name__)


class _Effort(NamedTuple):
    rounds: int
    """The most validations in one fit."""
    work: float
    """Another shape is tried while the events trained on, times their dimensions, are fewer."""


EFFORTS = {"low": _Effort(6, 0), "normal": _Effort(14, 6e8), "high": _Effort(40, 2e10)}


@dataclass(frozen=True)
class Plan:
    """A recipe, and the bytes that its item table may take."""

    recipe: Recipe
    dense_bits: Bits
    table_bytes: int | None


def _recipe(dataset: SequenceDataset, options: TrainOptions, dim: int, tower: bool) -> Recipe:
    rows = dataset.log.blocks.rows
    batch_size = 2 ** round(math.log2(np.clip(2 * math.sqrt(rows), 64, 4096)))
    rate = _RATE if dataset.ordered else _SET_RATE
    if not dataset.ordered:
        # A short fit does best with more steps, and gentler ones that keep the first vectors.
        is_short = options.epochs is not None and options.epochs <= FEW_EPOCHS
        batch_size *= 2 if is_short else 4
        rate = short(rate * min(((options.epochs or math.inf) + 1) / (FEW_EPOCHS + 2), 1))
    return Recipe(
        model=RETRIEVER,
        embedding=str(methods(options)[0]),
        dim=dim,
        hidden=options.hidden or ((min(2 * dim, 128),) if tower else ()),
        batch_size=options.batch_size or batch_size,
        min_count=options.min_count or 1,
        lr=options.lr or rate,
        l2=options.l2 or 0,
        epochs=options.epochs,
    )


def plan(dataset: SequenceDataset, options: TrainOptions, recipe: Recipe) -> Plan:
    """The recipe's share of the budget. Raises BudgetError if it cannot fit."""
    budget = options.budget
    method, site = item_site(dataset, recipe, budget)
    if why := method.objection(RETRIEVER, site):
        raise OptionError(f"--embedding {method.name} cannot be used here: {why}.")
    bits = method.precision(budget is not None)
    if budget is None:
        return Plan(recipe, bits, None)
    least = method.smallest(site)
    taken = least + max(fixed_bytes(one, recipe, bits) for one in (dataset, dataset.whole))
    users = 0.0
    if not options.no_users:
        taken += least_user_bytes(recipe.dim)
        users = _USER_WORTH * min(len(dataset.log.user_keys), most_users(dataset, recipe.dim))
    if taken > budget:
        raise BudgetError(budget, taken)
    share = 1 - min(users / (users + site.ids), _MOST_USERS_SHARE)
    return Plan(recipe, bits, least + int(share * (budget - taken)))


def _suits(dataset: SequenceDataset, options: TrainOptions, found: Plan) -> bool:
    """Whether the budget is large enough for this shape, or a narrower one would do better."""
    if options.budget is None or found.table_bytes is None:
        return True
    recipe = found.recipe
    method, site = item_site(dataset, recipe, found.table_bytes)
    catalogue = len(dataset.catalogue.encoded)
    narrowest = fixed_bytes(dataset, _recipe(dataset, options, 2, False), found.dense_bits)
    dense = fixed_bytes(dataset, recipe, found.dense_bits) - narrowest
    # An item of one or two events needs few bits, or none.
    items = np.minimum(dataset.exposure / 4, 1).sum()
    return bool(
        dense <= _DENSE_SHARE * (options.budget - catalogue)
        and 8 * found.table_bytes >= _BITS_PER_WEIGHT * recipe.dim * items
        and method.suits(site)
    )


def plans(dataset: SequenceDataset, options: TrainOptions) -> list[Plan]:
    """The shapes that are worth trying, the most promising first."""
    events = dataset.log.blocks.rows
    fixed = options.dim is not None and options.model == RETRIEVER
    tower = events >= _TOWER_EVENTS and not fixed
    widest = max(min(math.sqrt(events) / 3, len(dataset.log.ids) / 2), 8)
    widest = min(widest, _WIDEST * (1 if dataset.ordered else 2))

    def fitting(dims: list[int], tower: bool) -> list[Plan]:
        found = []
        for dim in dims:
            try:
                found.append(plan(dataset, options, _recipe(dataset, options, dim, tower)))
            except BudgetError:
                if dim == dims[-1] and not found and not tower:
                    raise
        return found

    held = [dim for dim in _DIMS if dataset.log.allowance.ids(dim + 1) >= len(dataset.log.ids)]
    dims = [options.dim] if options.dim else held or [_DIMS[-1]]
    ladder = fitting(dims, tower) or fitting(dims, tower := False)
    good = (p for p in ladder if p.recipe.dim <= widest and _suits(dataset, options, p))
    first = next(good, ladder[-1])
    at = ladder.index(first)
    others = [] if fixed or options.hidden else [not tower]
    flipped = [_recipe(dataset, options, first.recipe.dim, other) for other in others]
    rivals = ladder[max(at - 1, 0) : at] + ladder[at + 1 : at + 2]
    for recipe in flipped:
        try:
            rivals.append(plan(dataset, options, recipe))
        except BudgetError:
            continue
    return [first, *rivals]


def _half_lives(dataset: SequenceDataset, options: TrainOptions) -> list[float]:
    """The one by which the popular items rank best, if that is clearly better, and then none."""
    log = dataset.log
    if options.half_life and not log.has_clock:
        raise OptionError("--half-life needs --time, and a column of real dates or times.")
    if options.half_life is not None or not log.has_clock:
        return [options.half_life or 0]
    losses = {
        hours: ranking_loss(Popular(replace(dataset, half_life=hours).catalogue), dataset)
        for hours in (0, *dataset.half_lives())
    }
    best = min(losses, key=losses.__getitem__)
    return [best, 0] if losses[best] * _TRENDS < losses[0] else [0]


class Trial(NamedTuple):
    """A fit that has run as far as was worth it."""

    plan: Plan
    fit: RetrieverFit
    unpacked: float

    def settle(self, options: TrainOptions) -> TrainOptions:
        """The options with this trial's choices filled in."""
        recipe = self.plan.recipe
        chosen = dict(recipe) | {"hidden": recipe.hidden or None}
        if self.fit.dataset.log.has_clock:
            chosen["half_life"] = self.fit.dataset.half_life
        return options.model_copy(update=chosen)


def search(dataset: SequenceDataset, options: TrainOptions, run: Run) -> Trial:
    """How fast items go stale is settled first, and then the shape, while the effort lasts."""
    effort = EFFORTS[options.effort]
    work = 0.0

    def better(best: Trial | None, varied: SequenceDataset, found: Plan) -> Trial:
        nonlocal work
        bar = best.fit.loss * (1 - _TIE) if best else math.inf
        fit = RetrieverFit(varied, found.recipe, found.table_bytes, run, effort.rounds)
        fit.advance(bar)
        work += max(fit.epochs.values(), default=1) * varied.rows * max(found.recipe.dim, 32)
        unpacked = fit.loss
        while unpacked < bar and fit.advance():
            pass
        return best if best and max(unpacked, fit.loss) >= bar else Trial(found, fit, unpacked)

    best = None
    refusals = []
    for hours in _half_lives(dataset, options)[: 2 if effort.work else 1]:
        varied = replace(dataset, half_life=hours)
        if hours:
            _log.info("Trying a half-life of %g hours for the items' popularity.", hours)
        try:
            best = better(best, varied, plans(varied, options)[0])
        except BudgetError as refusal:  # the catalogue's size depends on the popularity
            refusals.append(refusal)
    if not best:
        raise min(refusals, key=lambda refusal: refusal.smallest)
    for found in plans(best.fit.dataset, options)[1:]:
        if work < effort.work:
            best = better(best, best.fit.dataset, found)
    return best
