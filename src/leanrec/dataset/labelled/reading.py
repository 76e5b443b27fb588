"""The steps of reading a labelled log: choose its columns, scan, count the IDs, and encode."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from leanrec.dataset.dataset import Dataset
from leanrec.dataset.infer.schema import (
    declared_roles,
    in_own_spelling,
)
from leanrec.dataset.joins.reading import Joined, SideSource, open_sides
from leanrec.dataset.labelled.encoding import encode
from leanrec.dataset.labelled.log import Reading, ScannedLog, Settled
from leanrec.dataset.labelled.ranks import agreed
from leanrec.dataset.scan import separators
from leanrec.dataset.vocab import admission, numbering
from leanrec.errors import DataError, OptionError
from leanrec.features.names import plain
from leanrec.features.schema import MAX_COLUMNS, Schema
from leanrec.host import paging
from leanrec.io.paths import all_files
from leanrec.io.sources import Source
from leanrec.options import DataOptions

_COUNTED = 3  # keys in memory while they are counted, for each ID that memory could train
_ABSENT_KEYS = 200_000  # of a side table, that may get a row though the log lacks them

_log = logging.getLogger(__name__)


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


def _with_side_keys(
    admitted: list[np.ndarray], schema: Schema, joins: Sequence[Joined]
) -> list[np.ndarray]:
    for joined in joins:
        vocab = schema.layout.vocabs[schema.field_of(joined.key)]
        absent = joined.keys[~np.isin(joined.keys, admitted[vocab])]
        admitted[vocab] = np.concatenate([admitted[vocab], absent[:_ABSENT_KEYS]])
    return admitted


def _numbering(
    log: ScannedLog,
    settled: Settled,
    earlier: list[tuple[np.ndarray, np.ndarray]],
    joins: Sequence[Joined],
) -> numbering.Numbering:
    """Count the IDs, and give codes to those that fit."""
    how = log.how
    capacity = min(how.world.gather(how.capacity))
    # What is kept of a side table is chosen by the counts of all its keys.
    sharded = how.sharded and not joins
    vocabs = len(settled.schema.vocabularies)
    census = admission.Census(vocabs, _COUNTED * capacity.held, how.world, sharded)
    numbering.take_census(settled.schema, log.chunks(), earlier, census)
    admitted = admission.admit(census, settled.least_count, how.min_count, capacity)
    ids = sum(census.shards.gather(sum(np.count_nonzero(census.owns(one)) for one in admitted)))
    most_held = max(census.shards.gather(sum(map(len, admitted))))
    if sharded:
        _log.info("Of %s IDs, a rank knows at most %s.", f"{ids:,}", f"{most_held:,}")
    if ids > capacity.held:
        _log.info("Training %s IDs, with the table's copies in temporary files.", f"{ids:,}")
        updated = max(how.allowance.paged_ids(how.width, tables=2), capacity.held)
        if how.checksums and most_held > updated:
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
    log = ScannedLog(options, how, advance)
    for side in sides:
        own = _scanned(side.source, side.names, options, kept)
        log.add_side(side.read(own | {name: columns[name] for name in own.keys() & columns}))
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
    dataset = encode(log, settled, numbers)
    for vocab, (keys, counts) in enumerate(earlier):
        np.add.at(dataset.vocabulary.counts, numbers.codes(vocab, keys), counts)
    dataset = agreed(dataset, numbers)
    pa.default_memory_pool().release_unused()
    return replace(dataset, schema=kept or dataset.schema, joins=joins)
