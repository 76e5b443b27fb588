"""Filling in the options that the user left open, so that the model can fit its budget."""

import math
from dataclasses import dataclass

import numpy as np

from leanrec.backbones.backbone import backbone_named
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.memory import Allowance
from leanrec.errors import BudgetError, OptionError
from leanrec.features.names import locate
from leanrec.nn import Method, Site
from leanrec.nn.method import parse_method
from leanrec.options import TrainOptions
from leanrec.storage.packed import Bits
from leanrec.training.distilled import DistilledFit
from leanrec.training.fit import Fit
from leanrec.training.recipe import Recipe
from leanrec.training.serialize import fixed_bytes
from leanrec.training.staged import Run

_PRIOR_PER_FIELD = 3  # the first L2 to try, times the training rows
_PRIORS = (10, 80)
_LINEAR_PRIOR = 5
_RATE = 0.005  # more fields move the output further, so they step more gently
_RATE_FIELDS = 10
_DENSE_SHARE = 0.2  # of the budget
_BESIDE_PROFILE = 2  # times its bytes, that must be left for the model
USUAL_DIM = 16
_SHAPES = (
    (32, (128, 64)),  # only for a search that has effort to spare
    (32, (64, 32)),  # where a model of events starts
    (16, (64, 32)),
    (16, (32, 16)),
    (12, (32,)),
    (8, (32,)),
    (8, (16,)),
    (8, (8,)),
    (6, (8,)),
    (4, (8,)),
    (2, (4,)),
    (1, (2,)),
)


@dataclass(frozen=True)
class Plan:
    """A recipe, and the bytes that each of its embedders may take."""

    recipe: Recipe
    dense_bits: Bits
    budgets: tuple[int, ...] | None
    profiled: bool = True
    """Whether the file has room for what explanations and drift need of the training rows."""
    teachers: tuple[Recipe, ...] = ()

    def fit(self, dataset: Dataset, run: Run) -> Fit:
        """A fit that follows the plan, and has not begun."""
        if self.teachers:
            return DistilledFit(dataset, self.recipe, self.budgets, run, self.teachers)
        return Fit(dataset, self.recipe, self.budgets, run)

    def settle(self, options: TrainOptions) -> TrainOptions:
        """The options with the recipe's choices filled in."""
        chosen = {name: value for name, value in self.recipe if name != "columns"}
        chosen |= {name: chosen[name] or None for name in ("dim", "hidden")}
        return options.model_copy(update=chosen | {"counter": options.counter or ()})


def _concrete(embedding: str) -> str:
    return "adaptive" if embedding == "auto" else embedding.strip()


def methods(options: TrainOptions) -> list[Method]:
    """The method that `--embedding` names, and then those of single columns."""
    return [
        parse_method(_concrete(text)) for text in (options.embedding, *options.columns.values())
    ]


def short(value: float) -> float:
    """`value` to two significant digits."""
    return float(f"{value:.2g}")


def _columns(dataset: Dataset, options: TrainOptions) -> dict[str, str]:
    """The methods of single columns and crosses, under the model's own names for them."""
    names = [*dataset.schema.names, *map(":".join, dataset.schema.crosses)]
    given = options.columns.items()
    return {names[locate(name, names, "the features")]: _concrete(text) for name, text in given}


def shapes(
    options: TrainOptions, model: str, outputs: int, first: int = 0
) -> list[tuple[int, tuple[int, ...]]]:
    """The backbone's embedding sizes and hidden layers that the options allow, largest first."""
    backbone = backbone_named(model)
    fixed = next((method for method in methods(options) if method.dim), None)
    if fixed and (options.columns or options.dim not in (None, fixed.dim)):
        raise OptionError(f"{fixed.name} sets the size of every column's embedding to {fixed.dim}.")
    # A backbone with no vectors has a linear weight for each output, as far as there is room.
    most = 1024 if backbone.has_vectors else outputs - 1
    allowed = (
        (
            min((fixed and fixed.dim) or options.dim or dim, most),
            (options.hidden or hidden) * backbone.has_hidden,
        )
        for dim, hidden in _SHAPES[first:]
    )
    return list(dict.fromkeys(allowed))


def _recipes(dataset: Dataset, options: TrainOptions, model: str) -> list[Recipe]:
    """The backbone's recipes that the options allow, from the largest to the smallest."""
    rows = dataset.rows
    fields = len(dataset.schema.fields)
    backbone = backbone_named(model)
    batch_size = 2 ** round(math.log2(np.clip(4 * math.sqrt(rows), 32, 4096)))
    penalty = (
        np.clip(_PRIOR_PER_FIELD * fields, *_PRIORS) if backbone.has_vectors else _LINEAR_PRIOR
    )
    return [
        Recipe(
            model=model,
            embedding=_concrete(options.embedding),
            columns=_columns(dataset, options),
            dim=dim,
            hidden=hidden,
            batch_size=options.batch_size or batch_size,
            min_count=options.min_count or 2,
            lr=options.lr or short(_RATE * min(_RATE_FIELDS / fields, 1) ** 0.5),
            l2=short(penalty / rows) if options.l2 is None else options.l2,
            epochs=options.epochs,
            dropout=options.dropout,
        )
        for dim, hidden in shapes(
            options, model, dataset.objective.outputs, 1 if dataset.catalogue else 2
        )
    ]


def _check_fit(dataset: Dataset, recipe: Recipe) -> None:
    """Refuse a backbone or a method that makes no sense here."""
    if why := backbone_named(recipe.model).objection(dataset.schema.layout):
        raise OptionError(f"--model {recipe.model} does not suit this data: {why}.")
    for method, site in recipe.sites(dataset, None):
        if why := method.objection(recipe.model, site):
            raise OptionError(f"--embedding {method.name} cannot be used here: {why}.")


def _share(sites: list[tuple[Method, Site]], capacity: int) -> tuple[int, ...]:
    """Each method's least, and of the rest a share that grows with its number of IDs."""
    least = np.array([method.smallest(site) for method, site in sites])
    ids = np.array([site.ids + 1 for _, site in sites])
    return tuple((least + max(capacity - least.sum(), 0) * ids // ids.sum()).tolist())


def _teachers(dataset: Dataset, options: TrainOptions) -> tuple[Recipe, ...]:
    """The options' own recipe, made as large as a search's first one if it is smaller.

    Averaging the teachers does some of a strong penalty's work.
    """
    if not (count := options.teachers):
        return ()
    if (options.dim or 0) < USUAL_DIM:
        options = options.model_copy(update={"dim": None, "hidden": None, "lr": None})
    recipe = _recipes(dataset, options.model_copy(update={"l2": None}), options.model)[0]
    if options.l2 is not None:
        recipe = recipe.model_copy(update={"l2": min(options.l2, 2 * recipe.l2)})
    if not Allowance.of(options.memory).holds(dataset.most_codes, recipe.width, tables=2):
        raise OptionError("--teachers needs room for a second table. Give more --memory.")
    return (recipe,) * count


def plan(dataset: Dataset, options: TrainOptions) -> Plan:
    """The largest of the backbone's recipes that leaves the embedding most of the budget."""
    teachers = _teachers(dataset, options)
    recipes = _recipes(dataset, options, options.model)
    budget = options.budget
    _check_fit(dataset, recipes[0])
    bits = methods(options)[0].precision(budget is not None)
    if budget is None:
        return Plan(recipes[0], bits, None, teachers=teachers)
    plans = []
    smallest = math.inf
    least, bare = (fixed_bytes(dataset, recipes[-1], bits, with_it) for with_it in (True, False))
    sites = recipes[-1].sites(dataset, [budget] * (len(recipes[-1].columns) + 1))
    profiled = least + sum(_share(sites, 0)) + _BESIDE_PROFILE * (least - bare) <= budget
    fixed = [fixed_bytes(dataset, recipe, bits, profiled) for recipe in recipes[:-1]]
    fixed.append(least if profiled else bare)
    for recipe, cost in zip(recipes, fixed, strict=True):
        budgets = _share(recipe.sites(dataset, [budget] * (len(recipe.columns) + 1)), budget - cost)
        smallest = min(smallest, cost + sum(budgets))
        if cost + sum(budgets) <= budget:
            plans.append(Plan(recipe, bits, budgets, profiled, teachers))
            suits = (method.suits(site) for method, site in recipe.sites(dataset, budgets))
            if cost - fixed[-1] <= _DENSE_SHARE * (budget - fixed[-1]) and all(suits):
                break
    if not plans:
        raise BudgetError(budget, int(smallest))
    return plans[-1]


def models(options: TrainOptions) -> list[str]:
    """The backbones that are worth trying."""
    if options.model != "auto":
        return [options.model]
    names = min((method.models for method in methods(options)), key=len)
    if options.user and names[0] == "deepfm":
        return ["deepfm" if options.hidden else "fm"]  # two fields need no more than their product
    return list(names[: 1 if options.dim or options.hidden else None])


def starters(dataset: Dataset, options: TrainOptions) -> list[TrainOptions]:
    """The options with each backbone and method that is worth trying and can fit.

    They come in the order of their promise. Raises BudgetError if there is none.
    """
    changes = [{"model": model} for model in models(options)]
    if dataset.schema.histories and (options.embedding, options.model) == ("auto", "auto"):
        packed = "residual" if options.budget else "residual:bits=8,tolerance=0.001"
        changes.insert(0, {"model": "pnn", "embedding": packed})
    found = []
    refusals = []
    for change in changes:
        try:
            plan(dataset, candidate := options.model_copy(update=change))
            found.append(candidate)
        except BudgetError as refusal:
            refusals.append(refusal)
    if not found:
        raise min(refusals, key=lambda refusal: refusal.smallest)
    return found
