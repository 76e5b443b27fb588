"""Filling in the options that the user left open, so that the model can fit its budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from leanrec.budget.modelfile import fixed_bytes
from leanrec.data.corpus import Corpus
from leanrec.errors import BudgetError, OptionError
from leanrec.nn import Site
from leanrec.nn.method import parse_method
from leanrec.options import TrainOptions
from leanrec.storage.packed import Bits
from leanrec.training.recipe import Recipe, backbone_named

_PRIOR_PER_FIELD = 2  # the first L2 to try, times the training rows
_RATE, _RATE_FIELDS = 0.005, 10  # more fields move the logit further, so they step more gently
_DENSE_SHARE = 0.2  # of the budget
_SHAPES = (
    (16, (64, 32)),
    (16, (32, 16)),
    (12, (32,)),
    (8, (32,)),
    (8, (16,)),
    (6, (12,)),
    (4, (8,)),
    (2, (4,)),
    (1, (2,)),
)


@dataclass(frozen=True)
class Plan:
    """A recipe, and the share of the budget that its embedder has."""

    recipe: Recipe
    dense_bits: Bits
    embedding_budget: int | None


def check_names(options: TrainOptions) -> None:
    """Refuse an unknown method or model before any data is read."""
    if options.embedding != "auto":
        parse_method(options.embedding)
    if options.model != "auto":
        backbone_named(options.model)
    if not options.label:
        raise OptionError("Name the column to predict with --label.")


def short(value: float) -> float:
    """`value` to two significant digits."""
    return float(f"{value:.2g}")


def _recipes(corpus: Corpus, options: TrainOptions, model: str) -> Iterator[Recipe]:
    """The backbone's recipes that the options allow, from the largest to the smallest."""
    rows, backbone = len(corpus.train), backbone_named(model)
    batch_size = 2 ** round(math.log2(np.clip(2.5 * math.sqrt(rows), 32, 4096)))
    fields = len(corpus.schema.fields)
    prior = _PRIOR_PER_FIELD * (fields if backbone.has_vectors else 5)
    for dim, hidden in _SHAPES:
        yield Recipe(
            model=model,
            embedding="adaptive" if options.embedding == "auto" else options.embedding,
            dim=(options.dim or dim) if backbone.has_vectors else 0,
            hidden=(options.hidden or hidden) if backbone.has_hidden else (),
            batch_size=options.batch_size or batch_size,
            min_count=options.min_count or 2,
            lr=options.lr or short(_RATE * min(_RATE_FIELDS / fields, 1) ** 0.5),
            l2=short(prior / rows) if options.l2 is None else options.l2,
            epochs=options.epochs,
        )


def _plan(corpus: Corpus, options: TrainOptions, model: str) -> Plan:
    """The largest of the backbone's recipes that leaves the embedding most of the budget."""
    recipes = list(dict.fromkeys(_recipes(corpus, options, model)))
    bits = recipes[0].method.precision(options.budget is not None)
    if (budget := options.budget) is None:
        return Plan(recipes[0], bits, None)
    plans, smallest = [], math.inf
    fixed = [fixed_bytes(corpus.schema, recipe, bits) for recipe in recipes]
    for recipe, cost in zip(recipes, fixed, strict=True):
        site = Site(corpus.dictionary, recipe.width, recipe.min_count, budget - cost)
        method = recipe.method
        smallest = min(smallest, least := cost + method.smallest(site))
        if least <= budget:
            plans.append(Plan(recipe, bits, budget - cost))
            if cost - fixed[-1] <= _DENSE_SHARE * (budget - fixed[-1]) and method.suits(site):
                break
    if not plans:
        raise BudgetError(budget, int(smallest))
    return plans[-1]


def plans(corpus: Corpus, options: TrainOptions) -> list[Plan]:
    """One plan for each backbone that is worth trying. Raises BudgetError if none can fit."""
    models = [options.model]
    if options.model == "auto":
        models = ["deepfm"] if options.dim or options.hidden else ["deepfm", "lr"]
    found, refusals = [], []
    for model in models:
        try:
            found.append(_plan(corpus, options, model))
        except BudgetError as refusal:
            refusals.append(refusal)
    if not found:
        raise min(refusals, key=lambda refusal: refusal.smallest)
    return found
