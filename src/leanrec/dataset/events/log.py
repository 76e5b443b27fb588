"""A log of events as arrays: each user's events once, in order."""

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.dataset.events.blocks import Blocks
from leanrec.dataset.events.cells import EventCells, check_ids, chunks_of, is_whole
from leanrec.dataset.events.items import ItemColumn, Tags, read_items, tags_of, warn_of_unlisted
from leanrec.dataset.events.sorting import Sorter
from leanrec.dataset.infer import roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.memory import Allowance
from leanrec.dataset.scan import Chunk, Scanned
from leanrec.errors import OptionError
from leanrec.features import cells as reading
from leanrec.features import times
from leanrec.features.catalogue import ITEM, USER, Catalogue, keys_of
from leanrec.features.cells import in_column
from leanrec.features.ids import tidy
from leanrec.features.schema import Column, Schema
from leanrec.io.paths import all_files
from leanrec.io.sources import Source
from leanrec.kernels.ids.tally import Tally
from leanrec.options import DataOptions
from leanrec.storage.keyindex import KeyIndex

_FOR_LABELLED_ROWS = "label objective join dropout teachers positive group history cross"

_log = logging.getLogger(__name__)


class Pairs(NamedTuple):
    """Events as users' and items' numbers. An item that is not listed has a negative one."""

    users: np.ndarray
    items: np.ndarray


@dataclass(frozen=True, eq=False)
class EventLog:
    """Users and items are in memory. The events are too, unless they are too many."""

    schema: Schema
    """The user's column and the item's."""
    time: Column | None
    """Its role is `time` if it tells the clock, and `numeric` if it only gives an order."""
    user_keys: np.ndarray
    ids: list[int | str]
    """The items. Their numbers stay as they are in an update."""
    blocks: Blocks
    item_columns: tuple[ItemColumn, ...]
    novelty: np.ndarray
    """For each item: 1 if this update has listed it before its first event, and then ever less."""
    allowance: Allowance
    valid: Pairs | None = None
    checksums: tuple[int, ...] = ()
    """Of the events, of any for validation, and of the table of items."""

    def source(self, ranks: int) -> str:
        """Text that changes with any cell that was read."""
        return repr([*self.checksums, ranks])

    @property
    def has_clock(self) -> bool:
        return self.time is not None and self.time.role == "time"

    @property
    def streams(self) -> bool:
        """Whether the events are in a spill file."""
        return len(self.blocks) > 1

    @cached_property
    def tags(self) -> Tags:
        return tags_of(self.item_columns, len(self.ids))

    def catalogue(self, events: np.ndarray, repeats: bool) -> Catalogue:
        """A catalogue of no users, in which each item has these many `events`."""
        return Catalogue(
            self.schema.columns[ITEM],
            self.ids,
            Catalogue.popularity_of(events),
            KeyIndex.build([np.empty(0, np.int64)], [False]),
            **self.tags._asdict(),
            time=self.time and self.time.model_copy(update={"edges": ()}),
            repeats=repeats,
            leaders=Catalogue.leaders_of(events),
        )


def _names(source: Source, options: DataOptions) -> list[str | None]:
    """The user, the item, the time and the weight."""
    for name in _FOR_LABELLED_ROWS.split():
        if getattr(options, name, None):
            raise OptionError(f"--{name} is for labelled rows, and --user and --item for events.")
    if not (options.user and options.item):
        raise OptionError("A log of events needs both --user and --item.")
    given = options.user, options.item, options.time, options.weight
    names = [source.name(name) if name else None for name in given]
    used = [*filter(None, names), "history"]
    if len(set(used)) < len(used):
        raise OptionError(
            "--user, --item, --time and --weight each need a column of their own, and none "
            "called 'history'."
        )
    if others := [name for name in source.names if name not in names]:
        _log.info("Every row counts as one event. Not used: %s.", ", ".join(others))
    return names


def _id_column(name: str, whole: bool) -> Column:
    return Column(name=name, whole=whole, holds="number" if whole else "text")


def _keys(column: Column, scanned: Scanned) -> np.ndarray:
    """Those of the distinct cells."""
    with in_column(scanned.name):
        return column.keys(scanned.cells)[0]


def _listed(column: Column, parts: list[Scanned], ids: list[int | str]) -> list[int | str]:
    """The `ids`, and then the parts' other items. Those are sorted, and so take fewer bytes."""
    tally = Tally()
    tally.add(keys_of(column, ids))
    firsts = tally.add(np.concatenate([_keys(column, part) for part in parts]))[1]
    texts = tidy(pa.concat_arrays([part.cells for part in parts]).take(firsts))
    if not column.whole:
        return [*ids, *sorted(texts.to_pylist())]
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    integers = pc.match_substring_regex(texts, r"^(0|-?[1-9]\d*)$")
    others = texts.filter(pc.invert(integers)).to_pylist()
    return [*ids, *sorted(map(int, texts.filter(integers).to_pylist())), *sorted(others)]


def _time_column(scanned: Scanned, options: DataOptions) -> Column:
    with in_column(scanned.name):
        if roles.of_time(scanned) != "time":
            return Column(name=scanned.name, role="numeric")
        counts = np.ones(len(scanned.keys))
        return roles.describe(scanned, LabelCounts.unlabelled(counts), "time", options)


def _moments(column: Column, scanned: Scanned, options: DataOptions) -> np.ndarray:
    """NaN for an event with no time."""
    if options.day_first is not None:
        column = column.model_copy(update={"day_first": options.day_first})
    with in_column(scanned.name):
        is_clock = column.role == "time"
        values = column.values(scanned.cells) if is_clock else times.order(scanned.cells, None)
    return np.where(np.isfinite(values), values, np.nan)[scanned.codes]


def _weight_reader(sample: Scanned, options: DataOptions) -> Callable[[Scanned], np.ndarray]:
    with in_column(sample.name):
        mark = options.decimal or reading.settle_decimal(sample.cells)
        reading.mean_weight(reading.weights(sample.cells, mark))

    def read(scanned: Scanned) -> np.ndarray:
        with in_column(scanned.name):
            return reading.weights(scanned.cells, mark).astype(np.float32)[scanned.codes]

    return read


def _empty(schema: Schema, time: Column | None, allowance: Allowance) -> EventLog:
    keys = np.empty(0, np.int64)
    return EventLog(schema, time, keys, [], Blocks([]), (), np.empty(0, np.float32), allowance)


class _Numbers:
    """Users are numbered as they first appear. An unlisted item follows the listed ones."""

    def __init__(self, old: EventLog, ids: list[int | str]) -> None:
        self._columns = old.schema.columns
        self.listed = len(ids)
        self.known_users = Tally()
        self.known_users.add(old.user_keys)
        self._known_items = Tally()
        self._known_items.add(keys_of(self._columns[ITEM], ids))

    def users(self, scanned: Scanned) -> np.ndarray:
        return self.known_users.add(_keys(self._columns[USER], scanned))[0][scanned.codes]

    def items(self, scanned: Scanned) -> np.ndarray:
        return self._known_items.add(_keys(self._columns[ITEM], scanned))[0][scanned.codes]

    def of_known_users(self, users: Scanned, items: Scanned) -> Pairs:
        asking = self.known_users.find(_keys(self._columns[USER], users))[users.codes]
        taken = self.items(items)
        taken = np.where(taken < self.listed, taken, -taken)
        return Pairs(asking[asking >= 0], taken[asking >= 0])


def _add_learned(sorter: Sorter, blocks: Blocks) -> None:
    for first, events in zip(blocks.first_users, blocks, strict=False):
        columns = events.columns()
        del columns["firsts"]
        users = events.users + np.int32(first)
        sorter.add(columns | {"users": users, "fresh": np.zeros(len(events), bool)})


def _with_valid(
    log: EventLog, chunks: Iterable[Chunk], user: str, item: str, numbers: _Numbers
) -> EventLog:
    checksums = list(log.checksums)
    pairs = []
    for chunk in chunks:
        checksums.append(chunk.checksum())
        pairs.append(numbers.of_known_users(chunk[user], chunk[item]))
    valid = Pairs(*map(np.concatenate, zip(*pairs, strict=True)))
    return replace(log, valid=valid, checksums=tuple(checksums))


def _with_table(
    old: tuple[ItemColumn, ...], columns: list[ItemColumn], items: np.ndarray
) -> tuple[ItemColumn, ...]:
    """Row `r` of the table describes `items[r]`, and replaces what was known of it."""
    found = [one._replace(items=items[one.items].astype(np.int64)) for one in columns]
    for at, before in enumerate(old):
        kept = ~np.isin(before.items, items)
        found[at] = before._replace(
            items=np.r_[before.items[kept], found[at].items],
            keys=np.r_[before.keys[kept], found[at].keys],
        )
    return tuple(found)


def read_log(
    data: Any,
    options: DataOptions,
    allowance: Allowance,
    advance: Callable[[int], None],
    copies: int = 1,
    earlier: EventLog | None = None,
) -> EventLog:
    """The events, added to any `earlier` ones.

    If training will hold several `copies` of each, they must fit in memory.
    """
    header = earlier.schema.header if earlier else ()
    source = Source(data, options.named(), options, None, header, all_files(options.valid))
    user, item, time, weight = names = _names(source, options)
    assert user and item
    valid = None
    if options.valid is not None:
        valid = Source(options.valid, [user, item], options, None, source.supplied_header)
    listed = []
    if options.items is not None:
        known = earlier.item_columns if earlier else ()
        table_ids, table = read_items(options.items, item, options, known)
        listed.append(table_ids)
    chunks = chunks_of(source, list(filter(None, names)), advance, allowance, copies)
    cells = EventCells(chunks, user, item, allowance)
    listed.insert(0, cells.items)
    if not (old := earlier):
        columns = _id_column(user, cells.whole_users), _id_column(item, all(map(is_whole, listed)))
        clock = _time_column(cells.sample(time), options) if time else None
        old = _empty(Schema(columns=columns, header=source.supplied_header), clock, allowance)
    read_weights = _weight_reader(cells.sample(weight), options) if weight else None

    ids = _listed(old.schema.columns[ITEM], listed, old.ids)
    numbers = _Numbers(old, ids)
    if options.items is not None and not earlier:
        warn_of_unlisted(*(_keys(old.schema.columns[ITEM], part) for part in listed))
    most = allowance.events if copies == 1 else math.inf
    sorter = Sorter(allowance, most, by_position=earlier is not None and not earlier.has_clock)
    _add_learned(sorter, old.blocks)
    announced = np.full(len(ids), earlier is not None)
    for chunk in cells.drain():
        events = {
            "users": numbers.users(chunk[user]),
            "items": numbers.items(chunk[item]),
            "weights": np.ones(chunk.rows, np.float32),
            "fresh": np.ones(chunk.rows, bool),
        }
        check_ids(len(numbers.known_users), len(ids), allowance)
        if weight and read_weights:
            events["weights"] = read_weights(chunk[weight])
        if time and old.time:
            events["moments"] = _moments(old.time, chunk[time], options)
        announced[events["items"]] = False
        sorter.add(events)
    log = replace(
        old,
        user_keys=numbers.known_users.keys(),
        ids=ids,
        novelty=np.r_[old.novelty / 2, announced[len(old.ids) :]].astype(np.float32),
        allowance=allowance,
        checksums=tuple(cells.checksums),
    )
    checksum = 0
    if options.items is not None:
        described = _with_table(old.item_columns, table, numbers.items(table_ids))
        log = replace(log, item_columns=described)
        for part in (table_ids.keys, *(np.r_[one.items, one.keys] for one in table)):
            checksum = zlib.crc32(part.data, checksum)
    if valid:
        chunks = chunks_of(valid, [user, item], advance, allowance, copies)
        log = _with_valid(log, chunks, user, item, numbers)
    del numbers, chunk  # sorting needs their memory
    return replace(log, blocks=sorter.blocks(), checksums=(*log.checksums, checksum))
