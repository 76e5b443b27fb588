"""Each column's part in a row's raw outputs: its Shapley value, from any engine.

Columns are made known one after another, and a column's part is the change that it brings. One
that is not yet known reads its unseen row. The mean over an order and its reverse is exact for a
model that is a sum over columns and pairs of them. A tower's parts are estimated from a few such
orders. They always add up, and depend on no other row.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leanrec.features.examples import Examples, Ragged
from leanrec.runtime.engine import FileEngine

_UNKNOWN = 0x3C6EF372FE94F82B  # a key that no cell has
_ORDERS = 3  # for a tower
_MOST_STEPS = 100  # over all those orders, unless one alone has more
_IDS_AT_ONCE = 2_000_000


class Parts(NamedTuple):
    """The raw outputs are `baseline + parts.sum(1)`."""

    baseline: np.ndarray
    """`[outputs]`"""
    parts: np.ndarray
    """`[rows, columns, outputs]`"""


class Explainer:
    """For examples whose IDs are keys."""

    def __init__(self, engine: FileEngine) -> None:
        self._engine = engine
        model = engine.model
        schema = self._schema = model.schema
        count = len(schema.columns)
        terms = model.dense.get("sum")
        is_exact = count < 3 or (terms and not terms["layers"] and not schema.counters)
        random = np.random.default_rng(0)
        orders = 1 if is_exact else min(max(_MOST_STEPS // count, 1), _ORDERS)
        turns = np.argsort(random.random((orders, count)), 1)
        self._turns = np.vstack([turns, count - 1 - turns])
        """`[orders, columns]`: after how many others each column becomes known."""
        places = {name: at for at, name in enumerate(schema.names)}
        last = [
            self._turns[:, [places[n] for n in field.columns]].max(1) for field in schema.fields
        ]
        steps = np.arange(count + 1)[:, None]
        self._known = (np.transpose(last)[:, None] < steps).reshape(-1, len(schema.fields))
        """`[orders * steps, fields]`. A cross is known once all of its columns are."""
        self.ids_per_row = self._known.size

    def _hidden(self, examples: Examples, known: np.ndarray) -> Examples:
        """The examples once for each line of `known`."""
        layout = examples.layout
        size = len(examples)
        singles = np.where(known[:, None, layout.singles], examples.singles, _UNKNOWN)
        unknown = Ragged(np.array([_UNKNOWN]), np.arange(2))
        lists = [
            Ragged.join([own, unknown]).take(
                np.where(known[:, [at]], np.arange(size), size).ravel()
            )
            for at, own in zip(layout.lists, examples.lists, strict=True)
        ]
        numbers = examples.numbers
        if numbers is not None:
            fields = [self._schema.field_of(c.name) for c in self._schema.continuous_columns]
            numbers = (known[:, None, fields] * numbers).reshape(-1, len(fields))
        rows = len(known) * size
        singles = np.ascontiguousarray(singles).reshape(rows, len(layout.singles))
        return Examples(layout, singles, lists, np.zeros(rows, np.float32), None, numbers)

    def _parts(self, examples: Examples) -> Parts:
        orders, count = self._turns.shape
        pieces = np.array_split(self._known, self._known.size // _IDS_AT_ONCE + 1)
        raws = [self._engine.raw_of_keys(self._hidden(examples, known)) for known in pieces]
        raw = np.concatenate(raws).astype(float).reshape(orders, count + 1, len(examples), -1)
        changes = np.diff(raw, axis=1)[np.arange(orders)[:, None], self._turns]
        return Parts(raw[0, 0, 0], changes.mean(0).transpose(1, 0, 2))

    def uncentred(self, examples: Examples) -> Parts:
        """The baseline is the output when nothing is known. There must be some examples."""
        items = sum(len(ragged.items) for ragged in examples.lists) / len(examples)
        step = max(int(_IDS_AT_ONCE / (self.ids_per_row + items * len(self._known))), 1)
        bare = replace(examples, weights=None)
        found = [self._parts(bare.slice(at, at + step)) for at in range(0, len(examples), step)]
        return Parts(found[0].baseline, np.concatenate([one.parts for one in found]))

    def explain(self, examples: Examples) -> Parts:
        """The baseline is the mean output, if the file knows that. All is in the labels' units."""
        model = self._engine.model
        baseline, parts = self.uncentred(examples)
        if model.profile:
            baseline = baseline + model.profile.centres.sum(0)
            parts -= model.profile.centres
        for part, link in zip(model.objective.parts, model.objective.links, strict=True):
            run = slice(link["first"], link["end"])
            baseline[run] = part.natural(baseline[run], whole=True)
            parts[..., run] = part.natural(parts[..., run], whole=False)
        return Parts(baseline, parts)
