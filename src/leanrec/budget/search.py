"""The search behind `auto`: which plan, and how much L2, gives the least validation loss."""

from dataclasses import replace

import torch

from leanrec.budget.plan import Plan, short
from leanrec.data.corpus import Corpus
from leanrec.options import TrainOptions
from leanrec.training.fit import Fit

_L2_STEP = 3
_MOST_L2_STEPS = 4
_TIE, _OUT_OF_REACH = 0.0005, 0.04  # of the loss


def _start(corpus: Corpus, plan: Plan, device: torch.device, seed: int) -> Fit:
    """The plan's fit, after its first stage."""
    fit = Fit(corpus, plan.recipe, plan.budgets, device, seed)
    fit.advance()
    return fit


def _tune(best: Fit, plan: Plan, options: TrainOptions, device: torch.device) -> Fit:
    """Raise L2 while that helps, or else lower it while that helps."""
    for factor in (_L2_STEP, 1 / _L2_STEP) if options.l2 is None else ():
        for _ in range(_MOST_L2_STEPS):
            recipe = best.recipe.model_copy(update={"l2": short(best.recipe.l2 * factor)})
            trial = _start(best.corpus, replace(plan, recipe=recipe), device, options.seed)
            if trial.loss > best.loss * (1 - _TIE):
                break
            best = trial
        if best.recipe != plan.recipe:
            break
    return best


def search(
    corpus: Corpus, plans: list[Plan], options: TrainOptions, device: torch.device
) -> tuple[Plan, Fit]:
    """The best plan and its finished fit. A tie goes to the later plan, which is the faster."""
    best: tuple[Plan, Fit] | None = None
    for plan in plans:
        fit = _start(corpus, plan, device, options.seed)
        if best and fit.loss > best[1].loss * (1 + _OUT_OF_REACH):
            continue
        fit = _tune(fit, plan, options, device)
        if best and fit.loss > best[1].loss * (1 + _TIE):
            continue  # its later stages only make it smaller
        while fit.advance():
            pass
        if not best or fit.loss <= best[1].loss * (1 + _TIE):
            best = plan, fit
    assert best
    return best
