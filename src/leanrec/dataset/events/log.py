"""A log of events as arrays: each user's events once, in order."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.dataset.events.items import ItemColumn, Tags, read_items, tags_of
from leanrec.dataset.infer import roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.memory import Allowance
from leanrec.dataset.scan import Chunk, Scanned, scan_whole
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
from leanrec.runtime.events import in_order
from leanrec.storage.keyindex import KeyIndex

_log = logging.getLogger(__name__)


class Pairs(NamedTuple):
    """Events as users' and items' numbers. An item that is not listed has a negative one."""

    users: np.ndarray
    items: np.ndarray


@dataclass(frozen=True, eq=False)
class EventLog:
    """Events come user after user, and each user's from the oldest on."""

    schema: Schema
    """The user's column and the item's."""
    time: Column | None
    """Its role is `time` if it tells the clock, and `numeric` if it only gives an order."""
    user_keys: np.ndarray
    ids: list[int | str]
    """The items. Their numbers stay as they are in an update."""
    users: np.ndarray
    items: np.ndarray
    moments: np.ndarray | None
    """Seconds, by a clock."""
    weights: np.ndarray
    fresh: np.ndarray
    """A mask of the events that no earlier run has learned."""
    item_columns: tuple[ItemColumn, ...]
    novelty: np.ndarray
    """For each item: 1 if this update has listed it before its first event, and then ever less."""
    valid: Pairs | None = None
    checksums: tuple[int, ...] = ()
    """Of the events, of any for validation, and of the table of items."""

    def source(self, ranks: int) -> str:
        """Text that changes with any cell that was read."""
        return repr([*self.checksums, ranks])

    @property
    def has_clock(self) -> bool:
        return self.time is not None and self.time.role == "time"

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each user's events start."""
        return np.asarray(np.searchsorted(self.users, np.arange(len(self.user_keys) + 1)))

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
    for name in ("label", "objective", "join", "positive", "group", "history", "cross"):
        if getattr(options, name):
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


def _id_column(parts: list[Scanned]) -> Column:
    whole = all(roles.integer_valued(replace(part, cells=tidy(part.cells))) for part in parts)
    return Column(name=parts[0].name, whole=whole, holds="number" if whole else "text")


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
    """An event with no time counts as older than the others."""
    if options.day_first is not None:
        column = column.model_copy(update={"day_first": options.day_first})
    with in_column(scanned.name):
        is_clock = column.role == "time"
        values = column.values(scanned.cells) if is_clock else times.order(scanned.cells, None)
    known = np.isfinite(values)
    return np.where(known, values, values[known].min() - 1 if known.any() else 0)[scanned.codes]


def _weights(scanned: Scanned, options: DataOptions) -> np.ndarray:
    with in_column(scanned.name):
        mark = options.decimal or reading.settle_decimal(scanned.cells)
        values = reading.weights(scanned.cells, mark)[scanned.codes]
        reading.mean_weight(values)
    return values.astype(np.float32)


def _empty(schema: Schema, time: Column | None) -> EventLog:
    numbers = np.empty(0, np.int32)
    floats = np.empty(0, np.float32)
    moments = np.empty(0) if time else None
    fresh = np.empty(0, bool)
    keys = np.empty(0, np.int64)
    return EventLog(schema, time, keys, [], numbers, numbers, moments, floats, fresh, (), floats)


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
    """The events, added to any `earlier` ones. Training will hold `copies` of each."""
    header = earlier.schema.header if earlier else ()
    source = Source(data, options.named(), options, None, header, all_files(options.valid))
    user, item, time, weight = names = _names(source, options)
    assert user and item
    most = (allowance.table + allowance.chunk + allowance.buffer) / copies
    chunk = scan_whole(source, dict.fromkeys(filter(None, names)), [user, item], advance, most)
    valid: list[Chunk] = []
    if options.valid is not None:
        given = Source(options.valid, [user, item], options, None, source.supplied_header)
        valid.append(scan_whole(given, dict.fromkeys([user, item]), [user, item], advance, most))
    listed = [chunk[item]]
    if options.items is not None:
        known = earlier.item_columns if earlier else ()
        table_ids, table = read_items(options.items, item, options, known)
        listed.append(table_ids)
    old = earlier or _empty(
        Schema(
            columns=(_id_column([chunk[user]]), _id_column(listed)), header=source.supplied_header
        ),
        _time_column(chunk[time], options) if time else None,
    )

    columns = old.schema.columns
    ids = _listed(columns[ITEM], listed, old.ids)
    known_items = Tally()
    known_items.add(keys_of(columns[ITEM], ids))
    known_users = Tally()
    known_users.add(old.user_keys)

    def item_numbers(scanned: Scanned) -> np.ndarray:
        return known_items.add(_keys(columns[ITEM], scanned))[0][scanned.codes]

    users = np.r_[
        old.users, known_users.add(_keys(columns[USER], chunk[user]))[0][chunk[user].codes]
    ]
    items = np.r_[old.items, item_numbers(chunk[item])]
    weights = _weights(chunk[weight], options) if weight else np.ones(chunk.rows, np.float32)
    moments = None
    if time and old.time and old.moments is not None:
        moments = _moments(old.time, chunk[time], options)
        if earlier and not earlier.has_clock:  # each file may count its positions from the start
            moments += max(old.moments.max() + 1 - moments.min(), 0)
        moments = np.r_[old.moments, moments]
    order = in_order(users, items, moments)
    announced = np.bincount(items, minlength=len(ids))[len(old.ids) :] == 0
    log = replace(
        old,
        user_keys=known_users.keys(),
        ids=ids,
        users=users[order],
        items=items[order],
        moments=None if moments is None else moments[order],
        weights=np.r_[old.weights, weights][order],
        fresh=order >= len(old.users),
        novelty=np.r_[old.novelty / 2, announced & bool(earlier)].astype(np.float32),
    )
    checksums = [*(part.checksum() for part in (chunk, *valid)), 0]
    if options.items is not None:
        described = _with_table(old.item_columns, table, item_numbers(table_ids))
        log = replace(log, item_columns=described)
        for part in (table_ids.keys, *(np.r_[one.items, one.keys] for one in table)):
            checksums[-1] = zlib.crc32(part.data, checksums[-1])
    for part in valid:
        asking = known_users.find(_keys(columns[USER], part[user]))[part[user].codes]
        taken = item_numbers(part[item])
        taken = np.where(taken < len(ids), taken, -taken)
        log = replace(log, valid=Pairs(asking[asking >= 0], taken[asking >= 0]))
    return replace(log, checksums=tuple(checksums))
