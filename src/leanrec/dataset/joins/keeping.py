"""What a model keeps of a side table: some columns stored by key, and the rest folded.

A stored column is a feature like any other, and costs a few bits for every key. A folded one costs
nothing: its values have vectors only in training, which become part of each key's own.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from leanrec.dataset import bases
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.joins.reading import Joined
from leanrec.features.examples import Examples, Ragged
from leanrec.features.schema import Join, Schema
from leanrec.features.side_tables import SideColumn, SideTable
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex

_STORED_SHARE = 0.5  # of the budget, at most
_MOST_STORED = 8  # columns of one table
_SURE = 3  # standard errors
_KEY_ROWS = 10  # from which more rows of one key say little more about its side columns


def _table(dataset: Dataset, joined: Joined, names: Collection[str], budgeted: bool) -> SideTable:
    schema = dataset.schema
    lossy = budgeted and not schema.by_name[joined.key].whole
    index = KeyIndex.build([joined.keys], [lossy])
    order = np.zeros(index.rows, np.int64)
    order[index.find_in(0, joined.keys)] = 1 + np.arange(len(joined.keys))
    columns = {
        name: SideColumn.of(schema.by_name[name], values.take(order), schema.continuous)
        for name, values in joined.inputs.items()
        if name in names
    }
    return SideTable(joined.key, index, columns)


def _evidence(dataset: Dataset, rows: Examples, key: str, name: str) -> float:
    """How far keys' labels differ by the column's values, in standard errors above chance."""
    keys = np.asarray(rows.field(dataset.schema.field_of(key)))
    _, firsts, owners, counts = np.unique(keys, True, True, True)
    values = rows.field(dataset.schema.field_of(name))
    lists = values if isinstance(values, Ragged) else Ragged(values, np.arange(len(keys) + 1))
    lists = lists.take(firsts)
    means = np.bincount(owners, dataset.objective.high(rows.labels)) / counts
    weights = counts / (counts + _KEY_ROWS)
    pulls = (weights * (means - np.average(means, weights=weights)))[lists.owners()]
    variances = np.bincount(lists.items, pulls**2)
    squares = np.bincount(lists.items, pulls)[variances > 0] ** 2 / variances[variances > 0]
    return float(np.sum(squares - 1) / math.sqrt(2 * len(squares) + 1))


def to_fold(dataset: Dataset, budget: int | None, named: Collection[str]) -> tuple[str, ...]:
    """The side columns that are not worth storing. Those that an option has `named` are stored."""
    rows = dataset.train.load(0)
    capacity = _STORED_SHARE * (budget or math.inf)
    offers = []
    key_bytes = {}
    for at, joined in enumerate(dataset.joins):
        table = _table(dataset, joined, joined.inputs, budget is not None)
        key_bytes[at] = section.size(table.index.state())
        for name, column in table.columns.items():
            evidence = math.inf if name in named else _evidence(dataset, rows, joined.key, name)
            if evidence > _SURE or len(table.columns) <= _MOST_STORED:
                size = section.size(column.state())
                offers.append((max(evidence, 1) / size, size, at, name))
    stored: dict[str, int] = {}
    for _, size, at, name in sorted(offers, reverse=True):
        size += key_bytes[at]
        has_room = size <= capacity and list(stored.values()).count(at) < _MOST_STORED
        if has_room or name in named:
            stored[name] = at
            capacity -= size
            key_bytes[at] = 0
    return dataset.world.broadcast(tuple(n for n in dataset.schema.joined if n not in stored))


def _basis(schema: Schema, joined: Joined, names: Collection[str]) -> bases.KeyBasis:
    fields: list[np.ndarray | Ragged] = []
    for name in names:
        column = schema.by_name[name]
        values = joined.inputs[name].take(1 + np.arange(len(joined.keys)))
        fields += column.buckets(values) if column.role in ("numeric", "time") else [values]
    return bases.of_values(joined.keys, fields)


def keep(
    dataset: Dataset, folded: Collection[str], budgeted: bool, min_count: int, can_fold: bool = True
) -> Dataset:
    """The dataset with those side columns folded or else left out, and the others stored."""
    schema = dataset.schema
    if not schema.joins:
        return dataset
    vocabulary = dataset.vocabulary
    counts = vocabulary.counts.copy()
    joins = []
    tables = []
    shared = {}
    for join, joined in zip(schema.joins, dataset.joins, strict=True):
        stored = tuple(name for name in join.columns if name not in folded)
        others = tuple(name for name in join.columns if name in folded and can_fold)
        joins.append(Join(key=join.key, columns=stored, folded=join.folded + others))
        if stored:
            tables.append(_table(dataset, joined, stored, budgeted))
        if others:
            shared[join.key] = _basis(schema, joined, others)
            # A key that the log lacks gets a row too, as its side columns say something of it.
            vocab = schema.layout.vocabs[schema.field_of(join.key)]
            own = vocabulary.split(counts)[vocab]
            listed = np.isin(vocabulary.split(vocabulary.keys)[vocab], joined.keys)
            own[listed] = np.maximum(own[listed], min_count)
    kept = replace(
        dataset,
        schema=schema.changed(joins=joins),
        vocabulary=replace(vocabulary, counts=counts),
        side_tables=tuple(tables),
        folded=shared,
    )
    return kept.without(folded)
