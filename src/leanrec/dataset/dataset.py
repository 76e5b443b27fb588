"""A log that is ready to train on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leanrec.dataset import bases
from leanrec.dataset.bases import KeyBasis
from leanrec.dataset.joins.reading import Joined
from leanrec.dataset.labelled.split import Split
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab import sharding
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.features.catalogue import ITEM, Catalogue
from leanrec.features.counters import Counters
from leanrec.features.examples import Examples
from leanrec.features.schema import Column, Schema
from leanrec.features.side_tables import SideTable
from leanrec.host import paging
from leanrec.objectives import Objective, objective_of
from leanrec.storage import section

_STUDIED_ROWS = 200_000


def draw_negatives(examples: Examples, pool: np.ndarray, random: np.random.Generator) -> Examples:
    """Examples of events, with an item from `pool`, at random, in each negative."""
    singles = examples.singles.copy()
    negative = examples.labels == 0
    singles[negative, ITEM] = pool[random.integers(len(pool), size=np.count_nonzero(negative))]
    return replace(examples, singles=singles)


class HeldOut(NamedTuple):
    """Rows that were taken from the log for validation, and that the saved model is to learn."""

    examples: Shards
    """This rank's, as they are trained on."""
    rows: int
    """Those of all the ranks."""
    counts: np.ndarray
    """How often each code occurs in them. Empty once the vocabulary's counts include that."""


@dataclass(frozen=True)
class Dataset:
    """The examples' IDs are codes of the vocabulary. All but `train` is the same on every rank.

    If it is `sharded`, the vocabulary is not, and so neither are the codes of the validation rows.
    """

    schema: Schema
    vocabulary: Vocabulary
    train: Shards
    """This rank's training examples."""
    valid: Examples
    rows: int
    """The training examples of all the ranks."""
    mean_targets: np.ndarray
    """Theirs, by weight, for each output."""
    world: ProcessGroup = SINGLE
    source: str = ""
    """Text that changes with any cell that was read, on any rank."""
    counters: Counters | None = None
    catalogue: Catalogue | None = None
    """For a log of events: the users and items."""
    held_out: HeldOut | None = None
    """None if the user gave the validation rows."""
    joins: Sequence[Joined] = ()
    """The side table of each of the schema's joins."""
    side_tables: Sequence[SideTable] = ()
    folded: Mapping[str, KeyBasis] = field(default_factory=dict)
    """These two are what the model keeps of those, once that has been chosen."""
    plain_numbers: bool = False
    """Whether buckets share no vectors."""
    sharded: bool = False
    """Whether the ranks shard the vocabulary, as `vocab.sharding` describes, and so the table."""
    split: Split | None = None
    """What a checkpoint must keep for another number of ranks to read the same dataset."""

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.schema)

    @cached_property
    def owned(self) -> Vocabulary:
        """The keys whose rows this rank holds."""
        if not self.sharded:
            return self.vocabulary
        return self.vocabulary.where(sharding.is_owned(self.vocabulary, self.world))

    @cached_property
    def most_codes(self) -> int:
        """The size of the largest vocabulary that any rank holds."""
        return max(self.world.gather(len(self.vocabulary.keys)))

    def summed(self, counts: np.ndarray) -> np.ndarray:
        """From this rank's count for each code, to that of all the ranks."""
        if self.sharded:
            return sharding.summed(self.vocabulary, counts, self.world)
        return self.world.all_reduce(counts)

    def _bucket_basis(self, column: Column, rows: Examples, columns: int) -> KeyBasis | None:
        keys = self.vocabulary.keys[rows.field(self.schema.field_of(column.name))]
        count = len(column.edges) + 1
        keys = np.where((keys >= 0) & (keys < count), keys, count)
        high = self.objective.high(rows.labels)
        counts, sums = (np.bincount(keys, one, count + 1)[:-1] for one in (None, high))
        return bases.of_buckets(counts, sums, columns)

    @cached_property
    def bases(self) -> dict[int, KeyBasis]:
        """For each vocabulary of buckets, or of keys with folded columns."""
        schema = self.schema
        found = dict(self.folded)
        numbers = [column for column in schema.columns if column.role in ("numeric", "time")]
        if numbers and not self.plain_numbers:
            rows = self.train.load(0).slice(0, _STUDIED_ROWS)
            smooth = {one.name: self._bucket_basis(one, rows, len(numbers)) for one in numbers}
            found |= self.world.broadcast({name: one for name, one in smooth.items() if one})
        vocabs = schema.layout.vocabs
        return {vocabs[schema.field_of(name)]: one for name, one in found.items() if one.size}

    def encoded_sections(self) -> dict[str, bytes]:
        """Those of the model's file that are known before training."""
        known = {"catalogue": self.catalogue, "counters": self.counters}
        sections = {name: part.encoded for name, part in known.items() if part}
        return sections | {"joins": self._encoded_joins} if self.side_tables else sections

    @cached_property
    def _encoded_joins(self) -> bytes:
        return section.encode({"tables": [table.state() for table in self.side_tables]})

    @property
    def validates_in_sample(self) -> bool:
        """Whether the validation rows are trained on, so that their loss measures nothing."""
        return self.held_out is not None and not len(self.held_out.counts)

    def whole(self) -> "Dataset":
        """The same with the held-out rows among the training rows."""
        held = self.held_out
        assert held
        return replace(
            self,
            vocabulary=replace(self.vocabulary, counts=self.vocabulary.counts + held.counts),
            train=self.train.joined(held.examples),
            rows=self.rows + held.rows,
            held_out=held._replace(counts=held.counts[:0]),
        )

    def only_held_out(self) -> "Dataset":
        """The same with the held-out rows as the only training rows."""
        assert self.held_out
        return replace(self, train=self.held_out.examples, rows=self.held_out.rows)

    def mapped(self, change: Callable[[Examples], Examples]) -> "Dataset":
        """The same with every example that is or will be trained on changed."""
        held = self.held_out
        held = held and held._replace(examples=held.examples.map(change))
        return replace(self, train=self.train.map(change), held_out=held)

    def with_new_negatives(self, examples: Examples, random: np.random.Generator) -> Examples:
        """Examples of events, with negatives drawn from the items that have any."""
        first, last = self.vocabulary.starts[ITEM : ITEM + 2]
        pool = first + np.flatnonzero(self.vocabulary.counts[first:last])
        return draw_negatives(examples, pool, random)

    def sample(self, rows: int) -> "Dataset":
        """The same with about `rows` training examples, in whole shards, if it has more."""
        train = self.train.first(rows // self.world.size)
        return replace(self, train=train, rows=sum(self.world.gather(len(train))))

    def without(self, names: Collection[str]) -> "Dataset":
        """The same without some columns, which no cross, counter or history may use."""
        if not names:
            return self
        names = set(names)
        columns = [column for column in self.schema.columns if column.name not in names]
        schema = self.schema.changed(columns=columns)
        places = {field: at for at, field in enumerate(self.schema.fields)}
        fields = [places[field] for field in schema.fields]
        vocabs = list(dict.fromkeys(self.schema.layout.vocabs[at] for at in fields))
        numbers = [self.schema.continuous_columns.index(c) for c in schema.continuous_columns]
        kept = np.repeat(np.isin(range(len(self.vocabulary.hashed)), vocabs), self.vocabulary.sizes)
        codes = paging.stored(np.cumsum(kept, dtype=np.int32) - np.int32(1))

        def narrowed(examples: Examples) -> Examples:
            continuous = [examples.numbers[:, at] for at in numbers if examples.numbers is not None]
            rest = Examples.of(schema.layout, list(map(examples.field, fields)), continuous)
            rest = replace(rest, labels=examples.labels, weights=examples.weights)
            return replace(rest.translate(codes), groups=examples.groups)

        return replace(
            self.mapped(narrowed),
            schema=schema,
            vocabulary=self.vocabulary.select(vocabs),
            valid=narrowed(self.valid),
        )

    def without_numbers(self) -> "Dataset":
        """The same without its continuous features."""
        schema = self.schema.changed(continuous=False)

        def bare(examples: Examples) -> Examples:
            return replace(examples, layout=schema.layout, numbers=None)

        return replace(self.mapped(bare), schema=schema, valid=bare(self.valid))
