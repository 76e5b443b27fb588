"""A labelled log as scanned chunks, and what a sample of them settles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.dataset import copies, holdout
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.infer.roles import describe
from leanrec.dataset.infer.schema import (
    infer_schema,
)
from leanrec.dataset.joins.reading import SideSource
from leanrec.dataset.labelled.split import Split
from leanrec.dataset.memory import Allowance
from leanrec.dataset.sample import Sample, draw
from leanrec.dataset.scan import Chunk, scan
from leanrec.dataset.vocab import admission, numbering
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features.cells import in_column
from leanrec.features.schema import Column, Join, Schema
from leanrec.io.sources import Source
from leanrec.io.spill import SpillFile
from leanrec.objectives import objective_of
from leanrec.objectives.inference import read_labels
from leanrec.options import DataOptions

_GONE = 0.1  # of an occurrence


class Earlier(NamedTuple):
    """For an update: the schema to keep, and the IDs to start from. One rank has each of those."""

    schema: Schema
    vocabulary: Vocabulary
    fade: Callable[[int], float]
    """From the number of new rows to the share of the old counts that is left."""
    side_tables: Sequence[pa.Table] = ()

    def entries(self, rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each vocabulary's keys and faded counts, without those that have faded away."""
        faded = ((keys, self.fade(rows) * counts) for keys, counts in self.vocabulary.entries())
        return [(keys[counts > _GONE], counts[counts > _GONE]) for keys, counts in faded]


@dataclass(frozen=True)
class Reading:
    """What reading depends on, beside the user's options."""

    allowance: Allowance
    width: int = 17
    """Floats per ID."""
    min_count: int = 2
    continuous: bool = False
    world: ProcessGroup = SINGLE
    checksums: bool = False
    """Whether to fill in `Dataset.source`."""
    earlier: Earlier | None = None
    plain_numbers: bool = False
    """Whether buckets are of equal size, and share no vectors."""
    may_page: bool = False
    """Whether to turn paging on, if that lets more IDs be trained."""
    sharded: bool = False
    """Whether the ranks shard the vocabulary."""
    keeps_split: bool = False
    """Whether to fill in `Dataset.split`."""
    split: Split | None = None
    """That of a checkpoint's run on another number of ranks. It holds if the rows are the same."""

    @property
    def capacity(self) -> admission.Capacity:
        held = self.allowance.ids(self.width)
        paged = self.allowance.paged_ids(self.width, 2 if self.earlier else 1)
        return admission.Capacity(held, max(held, paged) if self.may_page else held)


class Settled(NamedTuple):
    """What a sample of the rows has decided."""

    schema: Schema
    rule: holdout.Holdout | None
    hashed: Sequence[bool]
    mean_weight: float
    weight_decimal: reading.Decimal | None
    most_valid: float
    least_count: int
    split: Split | None = None
    """If all this has been taken over from one."""


class ScannedLog:
    """This rank's rows as chunks. Those that memory cannot hold are in a spill file."""

    def __init__(self, options: DataOptions, how: Reading, advance: Callable[[int], None]) -> None:
        self.options = options
        self.how = how
        self._advance = advance
        self.train: list[Chunk] = []
        self.valid: list[Chunk] = []
        self.checksums: list[int] = []
        self._spill_file = SpillFile(how.allowance.buffer // 2)
        self._cost = 0
        self._names: list[str] = []
        self._print_sums: list[int] = []

    @property
    def spilled(self) -> bool:
        return self._cost > self.how.allowance.chunk

    def prints(self, chunk: Chunk) -> np.ndarray:
        """A fingerprint of each row."""
        return copies.fingerprints(chunk, self._names)

    def add_side(self, checksum: int) -> None:
        """Note a side table, which every rank has read."""
        self.checksums.append(checksum)
        self._print_sums.append(checksum)

    @property
    def rows_name(self) -> str:
        """`Split.rows`"""
        return repr(self._print_sums)

    def read(self, source: Source, columns: dict[str, str | None], into: list[Chunk]) -> None:
        world = self.how.world
        most = self.how.allowance.chunk
        labels = self.options.labels
        required = labels if len(labels) == 1 else ()
        for name in labels:
            source.name(name)
        batches = source.filled_batches(list(columns), required, world.rank, world.size)
        self._names = sorted(columns)
        print_sum = 0
        for chunk in scan(batches, columns, self._advance, most):
            into.append(chunk)
            if self.how.checksums:
                self.checksums.append(chunk.checksum())
            if self.how.keeps_split:
                print_sum += int(self.prints(chunk).sum())
            in_memory = [chunk] if self.spilled else [*self.train, *self.valid]
            self._cost += chunk.cost
            if self.spilled:
                for part in in_memory:
                    part.spill(self._spill_file)
        self._print_sums.append(sum(world.gather(print_sum)) % 2**64)
        if not any(world.gather(len(into))):
            raise DataError(f"There are no rows in {source.where}.")

    def weights(self, columns: Any, decimal: reading.Decimal | None) -> np.ndarray:
        """The weight of each row of a chunk's or a sample's columns."""
        column = columns[self.options.weight]
        with in_column(column.name):
            return reading.weights(column.cells, decimal)[column.codes]

    def labels(self, chunk: Chunk, schema: Schema) -> np.ndarray:
        objective = objective_of(schema)
        columns = [chunk[name] for name in schema.label_names]
        read = read_labels(objective, [column.cells for column in columns])
        return objective.joined([own[one.codes] for own, one in zip(read, columns, strict=True)])

    def _join(self, sample: Sample, sides: Sequence[SideSource]) -> list[Column]:
        """Give the sample and every chunk the side tables' columns. Gives the keys' columns."""
        keys = []
        for side in sides:
            column = sample.columns[side.key]
            if self.how.earlier:
                key = self.how.earlier.schema.by_name[side.key]
            else:
                counts = LabelCounts.unlabelled(np.bincount(column.codes, None, len(column.keys)))
                with in_column(side.key):
                    key = describe(column, counts, "categorical", self.options)
            side.match(key, column, must=not self.how.earlier)
            keys.append(key)
            sample.columns.update(side.columns_for(sample.columns))
            for chunk in (*self.train, *self.valid):
                side.attach(chunk)
        return keys

    def _taken_over(self, split: Split) -> Settled:
        return Settled(
            split.schema,
            split.holdout(self.train, self.prints, self.how.world),
            split.hashed,
            split.mean_weight,
            split.weight_decimal,
            np.inf,
            split.least_count,
            split,
        )

    def settle(self, source: Source, sides: Sequence[SideSource]) -> Settled:
        """Decide all that a sample of the rows can."""
        options = self.options
        how = self.how
        earlier = how.earlier
        sample = draw(self.train, self.valid, options.labels, how.allowance.chunk, how.world)
        keys = self._join(sample, sides)
        if how.split and how.split.rows == self.rows_name:
            return self._taken_over(how.split)
        schema = (
            earlier.schema.written_as(options)
            if earlier
            else infer_schema(sample, source, options, how.continuous, keys, how.plain_numbers)
        )
        if sides and not earlier:
            columns = (tuple(n for n in side.names if n in schema.by_name) for side in sides)
            joins = [
                Join(key=one.key, columns=own) for one, own in zip(sides, columns, strict=True)
            ]
            schema = schema.changed(joins=joins)
        weights = np.ones(len(sample.given))
        decimal = options.decimal
        if options.weight:
            with in_column(options.weight):
                cells = sample.columns[options.weight].cells
                decimal = decimal or reading.settle_decimal(cells) or schema.decimal
            weights = self.weights(sample.columns, decimal)
        with in_column(str(options.weight)):
            mean_weight = reading.mean_weight(weights)
        rule = None
        if options.valid is None:
            objective = objective_of(schema)
            chunks = ((one, objective.high(self.labels(one, schema))) for one in self.train)
            unsplit = holdout.Unsplit(sample, weights > 0, chunks, how.world, earlier is not None)
            rule = holdout.choose(unsplit, schema.columns, options)
        # While the whole log is in memory, a method that hashes can have even the rarest keys. A
        # checkpoint counts them too, since they may come again.
        counts_rarest = sample.share == 1 or how.checksums
        return Settled(
            schema,
            rule,
            earlier.vocabulary.hashed if earlier else numbering.hashed(schema, sample),
            mean_weight,
            decimal,
            min(sample.capacity, holdout.MOST_ROWS) if sample.share < 1 else np.inf,
            0 if counts_rarest else how.min_count,
        )

    def chunks(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Each chunk, and a mask of the rows that the model may learn: all but `--valid`."""
        for at, chunk in enumerate([*self.train, *self.valid]):
            yield chunk, np.full(chunk.rows, at < len(self.train))

    def split(self, settled: Settled) -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        """Each chunk, its labels, and a mask of its training rows."""
        for at, (chunk, learned) in enumerate(self.chunks()):
            labels = self.labels(chunk, settled.schema)
            if settled.rule:
                random = np.random.default_rng([self.options.seed, self.how.world.rank, at])
                strata = objective_of(settled.schema).high(labels)
                yield chunk, labels, ~settled.rule.mask(chunk, strata, random)
            else:
                yield chunk, labels, learned
