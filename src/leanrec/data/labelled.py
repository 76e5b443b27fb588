"""From a raw labelled log, of any length, to training and validation examples."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.data import cells as reading
from leanrec.data import holdout, numbering, survey
from leanrec.data.corpus import Corpus
from leanrec.data.dictionary import Dictionary
from leanrec.data.examples import Examples
from leanrec.data.memory import Allowance
from leanrec.data.sample import draw
from leanrec.data.scan import Chunk, scan, separators
from leanrec.data.schema import MAX_COLUMNS, Schema
from leanrec.data.shards import Shards
from leanrec.data.shelf import Shelf
from leanrec.data.sources import Source, in_column
from leanrec.errors import DataError
from leanrec.options import DataOptions
from leanrec.team import ALONE, Team

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What reading depends on, beside the user's options."""

    allowance: Allowance
    width: int = 17
    """Floats per ID."""
    min_count: int = 2
    continuous: bool = False
    team: Team = ALONE
    checksums: bool = False
    """Whether to fill in `Corpus.source`."""
    earlier: tuple[Schema, Dictionary] | None = None
    """For an update: the schema to keep, and the IDs to start from."""


def _columns(source: Source, options: DataOptions, kept: Schema | None) -> dict[str, str | None]:
    """The columns to scan, with their list separators."""
    splitting = [*filter(None, (options.group, options.time))] if options.valid is None else []
    if kept:
        others = dict.fromkeys(filter(None, (options.label, options.weight, *splitting)))
        return others | {c.name: c.separator if c.role == "list" else None for c in kept.columns}
    declared = survey.declared_roles(options, source)
    names = [
        name
        for name in source.names
        if name.strip() and (declared.get(name) != "ignored" or name in splitting)
    ]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"There are {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    lists = {name for name, role in declared.items() if role == "list"}
    return separators(source, names, lists, {*declared, *splitting} - lists)


class _Log:
    """This rank's rows as chunks. Those that memory cannot hold are on a shelf."""

    def __init__(self, options: DataOptions, how: Reading, advance: Callable[[int], None]) -> None:
        self.options, self.how, self._advance = options, how, advance
        self.train: list[Chunk] = []
        self.valid: list[Chunk] = []
        self.checksums: list[int] = []
        self._shelf, self._cost = Shelf(how.allowance.shelf // 2), 0

    @property
    def shelved(self) -> bool:
        return self._cost > self.how.allowance.chunk

    def read(self, source: Source, columns: dict[str, str | None], into: list[Chunk]) -> None:
        team, most = self.how.team, self.how.allowance.chunk
        batches = source.filled_batches(list(columns), [str(self.options.label)], team=team)
        for chunk in scan(batches, columns, self._advance, most):
            waiting = [chunk] if self.shelved else [*self.train, *self.valid, chunk]
            into.append(chunk)
            self.checksums += [chunk.checksum()] if self.how.checksums else []
            self._cost += chunk.cost
            for part in waiting if self.shelved else ():
                part.shelve(self._shelf)
        if not any(team.gather(len(into))):
            raise DataError(f"There are no rows in {source.where}.")

    def weights(self, columns: Any) -> np.ndarray:
        """The weight of each row of a chunk's or a sample's columns."""
        column = columns[self.options.weight]
        with in_column(column.name):
            return reading.weights(column.cells, self.options.decimal)[column.codes]

    def settle(self, source: Source) -> "_Settled":
        """Decide all that a sample of the rows can."""
        options, how, (schema, known) = self.options, self.how, self.how.earlier or (None, None)
        sample = draw(self.train, self.valid, str(options.label), how.allowance.chunk, how.team)
        schema = schema or survey.survey(sample, source, options, how.continuous)
        with in_column(str(options.weight)):
            mean = reading.mean_weight(self.weights(sample.columns)) if options.weight else 1
        return _Settled(
            schema,
            holdout.choose(sample, schema.columns, options) if options.valid is None else None,
            known.hashed if known else numbering.hashed(schema, sample),
            mean,
            min(sample.room, holdout.MOST_ROWS) if sample.share < 1 else np.inf,
            # While the whole log is in memory, a method that hashes can have even the rarest keys.
            how.min_count if sample.share < 1 or known else 0,
        )

    def split(self, settled: "_Settled") -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        """Each chunk, its labels, and a mask of its training rows."""
        label, rule = settled.schema.label, settled.rule
        assert label
        for at, chunk in enumerate([*self.train, *self.valid]):
            with in_column(label.name):
                column = chunk[label.name]
                labels = label.read(column.cells)[column.codes]
            random = np.random.default_rng([self.options.seed, self.how.team.rank, at])
            given = np.full(chunk.rows, at >= len(self.train))
            yield chunk, labels, ~(rule.mask(chunk, labels, random) if rule else given)


class _Settled(NamedTuple):
    schema: Schema
    rule: holdout.Holdout | None
    hashed: Sequence[bool]
    mean_weight: float
    most_valid: float
    least_count: int


def _thinned(labels: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """A mask of about `share` of the labels, with at least one of each class that they have."""
    kept = random.random(len(labels)) < share
    kept[[pick(labels) for pick in (np.argmin, np.argmax) if len(kept)]] = True
    return kept


def _encode(log: _Log, settled: _Settled, numbers: numbering.Numbering) -> Corpus:
    """The chunks as examples. Those of a shelved log are shuffled, and shelved in their turn."""
    options, team = log.options, log.how.team
    held = sum(team.gather(sum(np.count_nonzero(~mask) for *_, mask in log.split(settled))))
    random = np.random.default_rng([options.seed, team.rank])
    shelf = Shelf(log.how.allowance.shelf // 2)
    counts, totals, chunks, valids = np.zeros(len(numbers.dictionary.keys)), np.zeros(4), [], []
    for chunk, labels, training in log.split(settled):
        weights = None
        if options.weight:
            weights = (log.weights(chunk) / settled.mean_weight).astype(np.float32)
        rows, others = np.flatnonzero(training), np.flatnonzero(~training)
        others = others[_thinned(labels[others], settled.most_valid / max(held, 1), random)]
        parts = random.permutation(rows) if log.shelved else rows, others
        examples, valid = (
            replace(part, labels=labels[own], weights=None if weights is None else weights[own])
            for part, own in zip(numbers.examples(chunk, *parts, counts), parts, strict=True)
        )
        chunk.readers.clear()  # this was its last use, and the examples can have its memory
        valids.append(valid)
        own = np.ones(len(rows)) if examples.weights is None else examples.weights
        totals += len(rows), examples.labels.sum(), own.sum(), (own * examples.labels).sum()
        chunks.append(examples.shelve(shelf) if log.shelved else examples)
        del examples

    valid = Examples.join([part for own in team.gather(valids) for part in own])
    count, positives, weight, positive_weight = team.total(totals).tolist()
    survey.check_classes(positives, count, "training", "Give more rows, or --valid.")
    mend = "Give more rows, or other rows as --valid."
    survey.check_classes(valid.labels.sum(), len(valid), "validation", mend)
    if settled.rule:
        figures = f"{held:,} of {count + held:,.0f}"
        _log.info("Held out %s rows for validation: %s.", figures, settled.rule.rule)
    if log.shelved:
        train = Shards.across(chunks, max(len(log.train), 1))
    else:
        train = Shards.of(Examples.join(chunks) if chunks else valid.slice(0, 0))
    dictionary = replace(numbers.dictionary, counts=team.total(counts))
    rate, source = positive_weight / max(weight, 1e-30), repr(team.gather(log.checksums))
    return Corpus(settled.schema, dictionary, train, valid, int(count), rate, team, source)


def read_corpus(
    data: Any, options: DataOptions, how: Reading, advance: Callable[[int], None]
) -> Corpus:
    """Read a labelled log. `advance` is told of each batch of rows."""
    kept, known = how.earlier or (None, None)
    hints = [*kept.names, str(options.label)] if kept else options.named()
    source = Source(data, hints, options, options.label, kept.header if kept else ())
    if not source.names:
        raise DataError(f"There are no rows in {source.where}.")
    options = options if kept else survey.in_own_spelling(options, source)
    columns, log = _columns(source, options, kept), _Log(options, how, advance)
    log.read(source, columns, log.train)
    if options.valid is not None:
        hints = [*(name for name in columns if name != options.label), str(options.label)]
        valid = Source(options.valid, hints, options, options.label, source.supplied_header)
        log.read(valid, columns, log.valid)
    settled, earlier = log.settle(source), known.entries() if known else []
    pa.default_memory_pool().release_unused()

    chunks = ((chunk, training) for chunk, _, training in log.split(settled))
    limits = settled.least_count, how.allowance.ids(how.width)
    admitted = numbering.admit(settled.schema, chunks, earlier, *limits, how.team)
    numbers = numbering.Numbering(settled.schema, admitted, settled.hashed)
    corpus = _encode(log, settled, numbers)
    for owner, (keys, counts) in enumerate(earlier):
        np.add.at(corpus.dictionary.counts, numbers.codes(owner, keys), counts)
    pa.default_memory_pool().release_unused()
    return corpus
