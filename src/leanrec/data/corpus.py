"""A log that is ready to train on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from leanrec.data.catalogue import Catalogue
from leanrec.data.counters import Counters
from leanrec.data.dictionary import Dictionary
from leanrec.data.examples import Examples
from leanrec.data.schema import Schema
from leanrec.data.shards import Shards
from leanrec.team import ALONE, Team


@dataclass(frozen=True)
class Corpus:
    """The examples' IDs are codes of the dictionary. All but `train` is the same on every rank."""

    schema: Schema
    dictionary: Dictionary
    train: Shards
    """This rank's training examples."""
    valid: Examples
    rows: int
    """The training examples of all the ranks."""
    rate: float
    """The share of them that are positive."""
    team: Team = ALONE
    source: str = ""
    """Text that changes with any cell that was read, on any rank."""
    counters: Counters | None = None
    catalogue: Catalogue | None = None
    """For a log of events: the users and items."""
    redraw: Callable[[np.random.Generator], Examples] | None = None
    """For a log of events: `train` again, with new negatives."""

    def sample(self, rows: int) -> "Corpus":
        """The same with about `rows` training examples, in whole shards, if it has more."""
        train = self.train.first(rows // self.team.size)
        return replace(self, train=train, rows=sum(self.team.gather(len(train))))

    def without(self, names: Collection[str]) -> "Corpus":
        """The same without some columns, which no cross, counter or history may use."""
        if not names:
            return self
        columns = [column for column in self.schema.columns if column.name not in names]
        schema = self.schema.changed(columns=columns)
        fields = [self.schema.fields.index(field) for field in schema.fields]
        owners = list(dict.fromkeys(self.schema.layout.owners[field] for field in fields))
        numbers = [self.schema.continuous_columns.index(c) for c in schema.continuous_columns]
        kept = np.repeat(np.isin(range(len(self.dictionary.hashed)), owners), self.dictionary.sizes)
        codes = np.cumsum(kept, dtype=np.int32) - np.int32(1)

        def narrowed(examples: Examples) -> Examples:
            continuous = [examples.numbers[:, at] for at in numbers if examples.numbers is not None]
            rest = Examples.of(schema.layout, list(map(examples.field, fields)), continuous)
            return replace(rest.translate(codes), labels=examples.labels, weights=examples.weights)

        return replace(
            self,
            schema=schema,
            dictionary=self.dictionary.select(owners),
            train=self.train.map(narrowed),
            valid=narrowed(self.valid),
        )

    def without_numbers(self) -> "Corpus":
        """The same without its continuous features."""
        schema = self.schema.changed(continuous=False)

        def bare(examples: Examples) -> Examples:
            return replace(examples, layout=schema.layout, numbers=None)

        return replace(self, schema=schema, train=self.train.map(bare), valid=bare(self.valid))
