"""A dataset with crosses and counters added, and columns folded or dropped, as the options ask."""

import math
from dataclasses import replace

import numpy as np

from leanrec.budget.plan import methods
from leanrec.dataset.counter_features import count, with_counters
from leanrec.dataset.crosses import with_crosses
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.joins.keeping import keep
from leanrec.dataset.memory import Allowance
from leanrec.dataset.vocab.counts import Counts
from leanrec.errors import OptionError
from leanrec.features.counters import Counters
from leanrec.features.examples import Examples
from leanrec.features.fields import field_keys
from leanrec.features.names import locate, spellings
from leanrec.features.schema import Schema
from leanrec.options import TrainOptions

_COUNTER_SHARE = 0.6  # of the budget, at most


def _single(dataset: Dataset, name: str) -> str:
    singles = [column.name for column in dataset.schema.columns if column.role != "list"]
    return singles[locate(name, singles, "the single-valued features")]


def counts(
    dataset: Dataset, options: TrainOptions, earlier: list[np.ndarray] | None = None
) -> dict[tuple[str, ...], Counts]:
    """The counts behind each of the options' counters, on top of `earlier` ones."""
    found = {}
    for at, group in enumerate(options.counter or ()):
        if dataset.catalogue:
            raise OptionError("--counter is for labelled rows, and --user and --item for events.")
        if dataset.objective.parts[0].outputs > 1:
            raise OptionError("--counter counts high and low labels, and classes have no order.")
        names = tuple(_single(dataset, name) for name in group)
        most = Allowance.of(options.memory).combinations // len(options.counter or ())
        found[names] = count(dataset, names, most, earlier[at] if earlier else None)
    return found


def variant(
    dataset: Dataset,
    options: TrainOptions,
    counted: dict[tuple[str, ...], Counts],
    within: Counters | None = None,
) -> Dataset:
    """The dataset that the options' model trains on. `counted` is as `counts` gives it.

    With `within`, the counters are clearly smaller than those.
    """
    schema = dataset.schema
    dropped = set(spellings(options.drop, schema.names, "the features"))
    crossed = [(_single(dataset, a), _single(dataset, b)) for a, b in options.crossed]
    groups = (*schema.crosses, *crossed, *schema.histories, *counted)
    needed = {name for group in groups for name in group}
    needed |= {join.key for join in schema.joins or ()}
    side = schema.joined
    folded = {side[locate(name, side, "the --join tables")] for name in options.fold or ()}
    dropped |= folded
    if dropped & needed or len(dropped) == len(schema.names) or (dropped and dataset.catalogue):
        raise OptionError(
            f"The model cannot do without {', '.join(sorted(dropped & needed or dropped))}."
        )
    capacity = _COUNTER_SHARE * (options.budget or math.inf)
    capacity = 0.8 * len(within.encoded) if within else capacity
    least = options.min_count or 2
    can_fold = methods(options)[0].takes_bases
    dataset = keep(dataset, dropped & set(side), options.budget is not None, least, can_fold)
    gone = {name for join in dataset.schema.joins or () for name in join.folded}
    if unused := {c.name: c.role for c in schema.columns if c.name in dropped - gone}:
        dataset = dataset.without(unused.keys() - side)
        dataset = replace(dataset, schema=dataset.schema.changed(dropped=unused))
    most = Allowance.of(options.memory).combinations // max(len(crossed), 1)
    dataset = with_crosses(dataset, crossed, most)
    return with_counters(dataset, counted, capacity)


def seen_by(schema: Schema, counters: Counters | None, base: Schema, keys: Examples) -> Examples:
    """Examples of the schema `base`, as keys, for a model of one of its variants."""
    own = field_keys(schema, lambda name, part: keys.field(base.field_of(name) + part), counters)
    places = map(base.continuous_columns.index, schema.continuous_columns)
    return Examples.of(schema.layout, own, [keys.numbers[:, at] for at in places])  # type: ignore[index]
