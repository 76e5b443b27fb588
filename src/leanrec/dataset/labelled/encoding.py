"""From scanned chunks to examples, split into training and validation rows."""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from leanrec.dataset.dataset import Dataset, HeldOut
from leanrec.dataset.labelled.log import ScannedLog, Settled
from leanrec.dataset.labelled.split import Split
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab import numbering
from leanrec.features.examples import Examples
from leanrec.host import paging
from leanrec.io.spill import SpillFile, spill_examples
from leanrec.objectives import Objective, objective_of
from leanrec.objectives.inference import check_varied

_log = logging.getLogger(__name__)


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


def _split(
    log: ScannedLog, settled: Settled, source: str, held: list[np.ndarray], scored: list[np.ndarray]
) -> Split:
    """From the fingerprints of this rank's held-out rows, and of those that thinning has left."""
    world = log.how.world
    return Split(
        world.size,
        source,
        log.rows_name,
        settled.schema,
        settled.hashed,
        float(settled.mean_weight),
        settled.weight_decimal,
        settled.least_count,
        settled.rule.rule if settled.rule else "",
        world.joined(held),
        world.joined(scored),
    )


def encode(log: ScannedLog, settled: Settled, numbers: numbering.Numbering) -> Dataset:
    """The chunks as examples. Those of a spilled log are shuffled, and spilled in their turn.

    The validation rows and the counts are as yet this rank's alone.
    """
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
    held_prints, scored_prints = ([np.empty(0, np.int64)] for _ in range(2))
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
        prints = log.prints(chunk)[other_rows] if log.how.keeps_split else other_rows
        chunk.readers.clear()  # this was its last use, and the examples can have its memory
        train.add(examples)
        if settled.rule:
            others.count_ids(held_counts)
            held.add(others)
            held_prints.append(prints)
        if name:
            others = replace(others, groups=groups)
        if settled.split and len(settled.split.scored):
            others = others.take(np.flatnonzero(np.isin(prints, settled.split.scored)))
        elif spared > settled.most_valid:
            used = _thinned(objective.high(others.labels), settled.most_valid / spared, random)
            others = others.take(used)
            scored_prints.append(prints[used])
        valids.append(others)
        del examples, unlabelled

    no_rows = next(chain(*world.gather([part.slice(0, 0) for part in valids[:1]])))
    valid = Examples.join(valids or [no_rows])
    rows = sum(world.gather(train.rows))
    totals, weights_of_totals = world.all_reduce(train.sums)
    extremes = objective.joined(list(np.vstack(world.gather(np.vstack(train.extremes))).T))
    weighted = "weighted " * bool(options.weight)
    mend = "Check --weight." if options.weight else "Give more rows, or --valid."
    check_varied(objective, extremes, f"{weighted}training", mend)
    counted = valid.labels if valid.weights is None else valid.labels[valid.weights > 0]
    mend = "Give more rows, or other rows as --valid."
    check_varied(objective, world.joined([counted]), f"{weighted}validation", mend)
    shard_count = max(len(log.train), 1)
    empty = replace(no_rows, groups=None)
    held_out = None
    if settled.rule:
        figures = f"{spared:,} of {rows + spared:,}"
        _log.info("Held out %s rows for validation: %s.", figures, settled.rule.rule)
        held_out = HeldOut(held.shards(shard_count, empty), spared, paging.stored(held_counts))
    source = settled.split.source if settled.split else repr(world.gather(log.checksums))
    split = settled.split
    if log.how.keeps_split and not split:
        split = _split(log, settled, source, held_prints, scored_prints)
    return Dataset(
        settled.schema,
        replace(numbers.vocabulary, counts=counts),
        train.shards(shard_count, empty),
        valid,
        rows,
        totals / np.maximum(weights_of_totals, 1e-30),
        world,
        source,
        held_out=held_out,
        plain_numbers=log.how.plain_numbers,
        sharded=log.how.sharded,
        split=split,
    )
