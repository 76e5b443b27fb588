"""From a raw labelled log, of any length, to training and validation examples."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.dataset import holdout
from leanrec.dataset.dataset import Dataset, HeldOut
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.infer.roles import describe
from leanrec.dataset.infer.schema import (
    declared_roles,
    in_own_spelling,
    infer_schema,
)
from leanrec.dataset.joins.reading import Joined, SideSource, open_sides
from leanrec.dataset.memory import Allowance
from leanrec.dataset.sample import Sample, draw
from leanrec.dataset.scan import Chunk, scan, separators
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab import admission, numbering
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.errors import DataError, OptionError
from leanrec.features import cells as reading
from leanrec.features.cells import in_column
from leanrec.features.examples import Examples
from leanrec.features.names import plain
from leanrec.features.schema import MAX_COLUMNS, Column, Join, Schema
from leanrec.host import paging
from leanrec.io.paths import all_files
from leanrec.io.sources import Source
from leanrec.io.spill import SpillFile, spill_examples
from leanrec.objectives import Objective, objective_of
from leanrec.objectives.inference import check_varied, read_labels
from leanrec.options import DataOptions

_GONE = 0.1  # of an occurrence
_COUNTED = 3  # keys in memory while they are counted, for each ID that memory could train
_ABSENT_KEYS = 200_000  # of a side table, that may get a row though the log lacks them

_log = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """For an update: the schema to keep, and the IDs to start from."""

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

    @property
    def capacity(self) -> admission.Capacity:
        held = self.allowance.ids(self.width)
        paged = self.allowance.paged_ids(self.width, 2 if self.earlier else 1)
        return admission.Capacity(held, max(held, paged) if self.may_page else held)


def _scanned(
    source: Source, names: Sequence[str], options: DataOptions, kept: Schema | None
) -> dict[str, str | None]:
    """Those of the columns `names` that are to be scanned, with their list separators."""
    if kept:
        features = (kept.by_name.get(name) for name in names)
        return {c.name: c.separator if c.role == "list" else None for c in features if c}
    declared = declared_roles(options, source)
    names = [name for name in names if name.strip() and declared.get(name) != "ignored"]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"There are {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    lists = {name for name, role in declared.items() if role == "list"}
    singles = {*declared, options.group, options.time} - lists
    return separators(source, names, lists & set(names), singles) if names else {}  # type: ignore[arg-type]


def _columns(
    source: Source, options: DataOptions, kept: Schema | None, sides: Sequence[SideSource]
) -> dict[str, str | None]:
    """The log's columns to scan, with their list separators."""
    splitting = [options.group, options.time] if options.valid is None else []
    others = [*options.labels, options.weight, *splitting, options.validation_group]
    own = [n for n in kept.names if n not in kept.joined or source.has(n)] if kept else source.names
    features = _scanned(source, own, options, kept)
    declared = declared_roles(options, source) if not kept else {}
    for side in sides:
        if (role := declared.get(side.key, "categorical")) != "categorical":
            raise OptionError(f"Column {side.key!r} cannot be both a key of --join and {role}.")
        if shared := [name for name in side.names if name in others]:
            raise DataError(
                f"Column {shared[0]!r} must come from the log alone, and not {side.where}."
            )
    singles = dict.fromkeys(filter(None, others))
    columns = singles | features if kept else features | {n: features.get(n) for n in singles}
    return columns | dict.fromkeys(side.key for side in sides)


class _Log:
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

    @property
    def spilled(self) -> bool:
        return self._cost > self.how.allowance.chunk

    def read(self, source: Source, columns: dict[str, str | None], into: list[Chunk]) -> None:
        world = self.how.world
        most = self.how.allowance.chunk
        labels = self.options.labels
        required = labels if len(labels) == 1 else ()
        for name in labels:
            source.name(name)
        batches = source.filled_batches(list(columns), required, world.rank, world.size)
        for chunk in scan(batches, columns, self._advance, most):
            into.append(chunk)
            if self.how.checksums:
                self.checksums.append(chunk.checksum())
            in_memory = [chunk] if self.spilled else [*self.train, *self.valid]
            self._cost += chunk.cost
            if self.spilled:
                for part in in_memory:
                    part.spill(self._spill_file)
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

    def settle(self, source: Source, sides: Sequence[SideSource]) -> "_Settled":
        """Decide all that a sample of the rows can."""
        options = self.options
        how = self.how
        earlier = how.earlier
        sample = draw(self.train, self.valid, options.labels, how.allowance.chunk, how.world)
        keys = self._join(sample, sides)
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
        return _Settled(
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

    def split(self, settled: "_Settled") -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        """Each chunk, its labels, and a mask of its training rows."""
        for at, (chunk, learned) in enumerate(self.chunks()):
            labels = self.labels(chunk, settled.schema)
            if settled.rule:
                random = np.random.default_rng([self.options.seed, self.how.world.rank, at])
                strata = objective_of(settled.schema).high(labels)
                yield chunk, labels, ~settled.rule.mask(chunk, strata, random)
            else:
                yield chunk, labels, learned


class _Settled(NamedTuple):
    schema: Schema
    rule: holdout.Holdout | None
    hashed: Sequence[bool]
    mean_weight: float
    weight_decimal: reading.Decimal | None
    most_valid: float
    least_count: int


def _thinned(strata: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """The places of about `share` of the rows, with at least one of each stratum that they have."""
    kept = random.random(len(strata)) < share
    kept[np.unique(strata, return_index=True)[1]] = True
    return np.flatnonzero(kept)


class _Pile:
    """Examples, chunk after chunk, and their totals. With a `spill_file`, they are kept there."""

    def __init__(self, objective: Objective, spill_file: SpillFile | None) -> None:
        self._objective = objective
        self._spill_file = spill_file
        self._chunks = list[Examples]()
        self.rows = 0
        self.sums = np.zeros((2, objective.outputs))
        """As `Objective.target_sums` gives them."""
        self.extremes = [np.empty((0, len(objective.parts)), np.float32)]
        """Each label's least and greatest value in each chunk, among rows that weigh anything."""

    def add(self, examples: Examples) -> None:
        labels = examples.labels
        weights = np.ones(len(labels)) if examples.weights is None else examples.weights
        self.rows += len(labels)
        self.sums += self._objective.target_sums(labels, weights)
        if len(weighted := labels[weights > 0]):
            weighted = weighted.reshape(len(weighted), -1)
            self.extremes.append(np.array([np.fmin.reduce(weighted), np.fmax.reduce(weighted)]))
        self._chunks.append(
            spill_examples(examples, self._spill_file) if self._spill_file else examples
        )

    def shards(self, count: int, empty: Examples) -> Shards:
        if self._spill_file and self._chunks:
            return Shards.across(self._chunks, count)
        return Shards.of(Examples.join(self._chunks) if self._chunks else empty)


def _encode(log: _Log, settled: _Settled, numbers: numbering.Numbering) -> Dataset:
    """The chunks as examples. Those of a spilled log are shuffled, and spilled in their turn."""
    options = log.options
    world = log.how.world
    objective = objective_of(settled.schema)
    spared = sum(world.gather(sum(int(np.sum(~mask)) for *_, mask in log.split(settled))))
    random = np.random.default_rng([options.seed, world.rank])
    buffer = 0 if paging.is_on() else log.how.allowance.buffer // 2
    spill_file = SpillFile(buffer) if log.spilled else None
    train = _Pile(objective, spill_file)
    held = _Pile(objective, spill_file)
    valids = []
    counts, held_counts = np.zeros((2, len(numbers.vocabulary.keys)))
    for chunk, labels, training in log.split(settled):
        weights = None
        if options.weight:
            weights = log.weights(chunk, settled.weight_decimal) / settled.mean_weight
            weights = weights.astype(np.float32)
        parts = [np.flatnonzero(training), np.flatnonzero(~training)]
        if spill_file:
            parts = [random.permutation(part) for part in parts]
        train_rows, other_rows = parts
        unlabelled = numbers.examples(chunk, train_rows, other_rows, counts)
        examples, others = (
            replace(part, labels=labels[own], weights=None if weights is None else weights[own])
            for part, own in zip(unlabelled, parts, strict=True)
        )
        if name := options.validation_group:
            groups = chunk[name].keys[chunk[name].codes[other_rows]]
        chunk.readers.clear()  # this was its last use, and the examples can have its memory
        train.add(examples)
        if settled.rule:
            others.count_ids(held_counts)
            held.add(others)
        if name:
            others = replace(others, groups=groups)
        if spared > settled.most_valid:
            strata = objective.high(others.labels)
            others = others.take(_thinned(strata, settled.most_valid / spared, random))
        valids.append(others)
        del examples, unlabelled

    valid = Examples.join([part for own in world.gather(valids) for part in own])
    rows = sum(world.gather(train.rows))
    totals, weights_of_totals = world.all_reduce(train.sums)
    extremes = objective.joined(list(np.vstack(world.gather(np.vstack(train.extremes))).T))
    weighted = "weighted " * bool(options.weight)
    mend = "Check --weight." if options.weight else "Give more rows, or --valid."
    check_varied(objective, extremes, f"{weighted}training", mend)
    counted = valid.labels if valid.weights is None else valid.labels[valid.weights > 0]
    mend = "Give more rows, or other rows as --valid."
    check_varied(objective, counted, f"{weighted}validation", mend)
    shard_count = max(len(log.train), 1)
    empty = replace(valid.slice(0, 0), groups=None)
    held_out = None
    if settled.rule:
        figures = f"{spared:,} of {rows + spared:,}"
        _log.info("Held out %s rows for validation: %s.", figures, settled.rule.rule)
        held_counts = paging.stored(world.all_reduce(held_counts))
        held_out = HeldOut(held.shards(shard_count, empty), spared, held_counts)
    return Dataset(
        settled.schema,
        replace(numbers.vocabulary, counts=world.all_reduce(counts)),
        train.shards(shard_count, empty),
        valid,
        rows,
        totals / np.maximum(weights_of_totals, 1e-30),
        world,
        repr(world.gather(log.checksums)),
        held_out=held_out,
        plain_numbers=log.how.plain_numbers,
    )


def _with_side_keys(
    admitted: list[np.ndarray], schema: Schema, joins: Sequence[Joined]
) -> list[np.ndarray]:
    for joined in joins:
        vocab = schema.layout.vocabs[schema.field_of(joined.key)]
        absent = joined.keys[~np.isin(joined.keys, admitted[vocab])]
        admitted[vocab] = np.concatenate([admitted[vocab], absent[:_ABSENT_KEYS]])
    return admitted


def _numbering(
    log: _Log,
    settled: _Settled,
    earlier: list[tuple[np.ndarray, np.ndarray]],
    joins: Sequence[Joined],
) -> numbering.Numbering:
    """Count the IDs, and give codes to those that fit."""
    how = log.how
    capacity = min(how.world.gather(how.capacity))
    room = _COUNTED * capacity.held
    census = numbering.take_census(settled.schema, log.chunks(), earlier, room, how.world)
    admitted = admission.admit(census, settled.least_count, how.min_count, capacity)
    if (ids := sum(map(len, admitted))) > capacity.held:
        _log.info("Training %s IDs, with the table's copies in temporary files.", f"{ids:,}")
        updated = max(how.allowance.paged_ids(how.width, tables=2), capacity.held)
        if how.checksums and ids > updated:
            _log.warning("An update keeps %s of them, unless it has more --memory.", f"{updated:,}")
        paging.turn_on()
        paging.release()
    admitted = _with_side_keys(admitted, settled.schema, joins)
    return numbering.Numbering(settled.schema, admitted, settled.hashed)


def _sides_of(kept: Schema, sides: list[SideSource]) -> list[SideSource]:
    """An update's tables, in the order of the model's joins. The last given for a key counts."""
    by_key = {plain(side.key): side for side in sides}
    joins = {plain(join.key): join for join in kept.joins or ()}
    if unknown := by_key.keys() - joins.keys():
        raise OptionError(f"The model joins no table on {min(unknown)!r}. To add one, train anew.")
    for key, join in joins.items():
        by_key[key].key = join.key
        by_key[key].names = list(join.columns)
    return [by_key[key] for key in joins]


def read_dataset(
    data: Any, options: DataOptions, how: Reading, advance: Callable[[int], None]
) -> Dataset:
    """Read a labelled log. `advance` is told of each batch of rows."""
    kept = how.earlier.schema if how.earlier else None
    if kept:
        options = options.model_copy(update={"label": tuple(kept.label_names)})
    label = options.labels[0]
    hints = [*kept.names, *options.labels] if kept else options.named()
    commas = kept.written_as(options).commas_with(options.weight) if kept else None
    header = kept.header if kept else ()
    source = Source(data, hints, options, label, header, all_files(options.valid), commas)
    if not source.names:
        raise DataError(f"There are no rows in {source.where}.")
    if how.earlier and kept:
        tables = [*how.earlier.side_tables, *options.join]
        sides = _sides_of(kept, [SideSource(one, source, options, commas) for one in tables])
    else:
        sides = open_sides(options.join, source, options)
        names = [*source.names, *(n for side in sides for n in side.names if not source.has(n))]
        options = in_own_spelling(options, names, source.where)
    columns = _columns(source, options, kept, sides)
    log = _Log(options, how, advance)
    for side in sides:
        own = _scanned(side.source, side.names, options, kept)
        log.checksums.append(
            side.read(own | {name: columns[name] for name in own.keys() & columns})
        )
    log.read(source, columns, log.train)
    if options.valid is not None:
        hints = [*(name for name in columns if name != label), label]
        valid = Source(options.valid, hints, options, label, source.supplied_header, (), commas)
        log.read(valid, columns, log.valid)
    settled = log.settle(source, sides)
    joins = [side.joined(settled.schema) for side in sides]
    rows = sum(how.world.gather(sum(one.rows for one in log.train)))
    earlier = how.earlier.entries(rows) if how.earlier else []
    pa.default_memory_pool().release_unused()

    numbers = _numbering(log, settled, earlier, joins)
    dataset = _encode(log, settled, numbers)
    for vocab, (keys, counts) in enumerate(earlier):
        np.add.at(dataset.vocabulary.counts, numbers.codes(vocab, keys), counts)
    pa.default_memory_pool().release_unused()
    return replace(dataset, schema=kept or dataset.schema, joins=joins)
