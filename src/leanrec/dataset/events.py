"""From a log of events with no label to examples: each event, and sampled items beside it."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.dataset.dataset import Dataset, HeldOut, draw_negatives
from leanrec.dataset.infer import roles
from leanrec.dataset.items import Items, read_items
from leanrec.dataset.labelled import Reading
from leanrec.dataset.scan import Chunk, Scanned, scan_whole
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.errors import DataError, OptionError
from leanrec.features import times
from leanrec.features.catalogue import HISTORY_LENGTH, Catalogue
from leanrec.features.cells import in_column
from leanrec.features.examples import Examples, Layout, Ragged
from leanrec.features.schema import Column, Schema
from leanrec.io.paths import all_files
from leanrec.io.sources import Source
from leanrec.kernels.ids.tally import Tally
from leanrec.objectives import Binary
from leanrec.options import DataOptions
from leanrec.storage.keyindex import KeyIndex

_VALID_EVENTS = 10_000
_VALID_NEGATIVES = 20

_log = logging.getLogger(__name__)


def _number(parts: list[Scanned]) -> tuple[Column, np.ndarray, pa.Array, list[np.ndarray]]:
    """The ID column that `parts` all are, its keys, their texts, and each part's rows as codes."""
    column = Column(name=parts[0].name, whole=all(map(roles.integer_valued, parts)))
    cells = pa.concat_arrays([part.cells for part in parts])
    tally = Tally()
    with in_column(column.name):
        codes, firsts = tally.add(column.keys(cells)[0])
    starts = np.cumsum([0, *(len(part.cells) for part in parts)])
    rows = [codes[start + part.codes] for start, part in zip(starts, parts, strict=False)]
    texts = cells.take(firsts)
    texts = pc.replace_substring_regex(texts, r"\.0+$", "") if column.whole else texts
    return column, tally.keys(), texts, rows


def _windows(items: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> Ragged:
    """`items[first:end]` for each pair, cut to the latest few."""
    return Ragged.of_slices(items, np.maximum(firsts, ends - HISTORY_LENGTH), ends)


def _beside_negatives(
    layout: Layout, users: np.ndarray, items: np.ndarray, histories: Ragged | None, negatives: int
) -> Examples:
    """The events, and then `negatives` copies of them with the label 0."""
    picks = np.tile(np.arange(len(users)), 1 + negatives)
    lists = [] if histories is None else [histories.take(picks)]
    labels = (np.arange(len(picks)) < len(users)).astype(np.float32)
    return replace(Examples.of(layout, [users[picks], items[picks], *lists]), labels=labels)


def _features(table: Items, places: np.ndarray, count: int) -> Ragged:
    """Each item's distinct features, where row `r` of the table is the item `places[r]`."""
    items, features = np.divmod(
        np.unique(places[table.rows] * table.count + table.features), table.count
    )
    return Ragged.of(features.astype(np.int32), np.bincount(items, minlength=count)).last(255)


def _order(columns: Chunk, time: str | None, rows: int, options: DataOptions) -> np.ndarray:
    """A number for each event by which to sort it: its time, or else a random one."""
    if not time:
        return np.random.default_rng(options.seed).random(rows)
    with in_column(time):
        moments = times.order(columns[time].cells, options.day_first)
    return np.nan_to_num(moments, nan=-np.inf)[columns[time].codes]


def _hold_out(
    users: np.ndarray, items: np.ndarray, moments: np.ndarray | None, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The places of some users' last events, and a mask of the events that are left to train on.

    An event's copies go with it: the same user and item at the same moment or, without moments,
    at any. A user with no other event is passed over.
    """
    lasts = np.flatnonzero(np.r_[users[1:] != users[:-1], True])
    last_of_user = np.repeat(lasts, np.diff(lasts, prepend=-1))
    copy = items == items[last_of_user]
    if moments is not None:
        copy &= moments == moments[last_of_user]
    chosen = random.permutation(np.unique(users[~copy]))[:_VALID_EVENTS]
    held = np.flatnonzero(copy & np.isin(users, chosen))
    # The first copy stands for them all, so that its history holds none of the others.
    places = held[np.searchsorted(users[held], chosen)]
    training = np.ones(len(users), bool)
    training[held] = False
    return places, training


def _names(source: Source, options: DataOptions) -> tuple[str, str, str | None]:
    for name in ("label", "positive", "weight", "group", "history", "cross"):
        if getattr(options, name):
            raise OptionError(f"--{name} is for labelled rows, and --user and --item for events.")
    if not (options.user and options.item):
        raise OptionError("A log of events needs both --user and --item.")
    user = source.name(options.user)
    item = source.name(options.item)
    time = source.name(options.time) if options.time else None
    if len({user, item, time, "history"}) < 4:
        raise OptionError("--user, --item and --time need three columns, none called 'history'.")
    if others := [name for name in source.names if name not in (user, item, time)]:
        _log.info("Every row counts as one event. Not used: %s.", ", ".join(others))
    return user, item, time


def read_events(
    data: Any,
    options: DataOptions,
    how: Reading,
    advance: Callable[[int], None],
    with_history: bool,
) -> Dataset:
    """Read a log of events. Without `options.valid`, users' last events are held out."""
    source = Source(data, options.named(), options, without=all_files(options.valid))
    user, item, time = _names(source, options)
    names = [user, item, *filter(None, [time])]
    # An event becomes an example for each negative too, and each has its own copy of the history.
    copies = (1 + options.negatives) * (HISTORY_LENGTH // 3 if with_history else 1)
    most = (how.allowance.table + how.allowance.chunk + how.allowance.buffer) / copies
    columns = scan_whole(source, dict.fromkeys(names), names[:2], advance, most)
    parts = [columns]
    size = columns.rows
    if options.valid is not None:
        given = Source(options.valid, names[:2], options, None, source.supplied_header)
        parts.append(scan_whole(given, dict.fromkeys(names[:2]), names[:2], advance, most))
    table = None if options.items is None else read_items(options.items, item, options, Binary())
    user_column, user_keys, _, user_rows = _number([part[user] for part in parts])
    listed = [*(part[item] for part in parts), *([table.ids] if table else [])]
    item_column, item_keys, texts, item_rows = _number(listed)

    # Events in order, user after user. An item's code follows all the users'.
    moments = _order(columns, time, size, options)
    order = np.lexsort((moments, user_rows[0]))
    users = user_rows[0][order]
    items = item_rows[0][order] + np.int32(len(user_keys))
    bounds = np.searchsorted(users, np.arange(len(user_keys) + 1))
    random = np.random.default_rng(options.seed)
    training = np.ones(size, bool)
    if options.valid is None:
        valid_ends, training = _hold_out(users, items, moments[order] if time else None, random)
        valid_users = users[valid_ends]
        valid_items = items[valid_ends]
        which = f"the last by {time!r}" if time else "one at random"
        _log.info("Held out an event of each of %s users: %s.", f"{len(valid_ends):,}", which)
    else:
        picks = random.permutation(len(user_rows[1]))[:_VALID_EVENTS]
        valid_users = user_rows[1][picks]
        valid_items = item_rows[1][picks] + np.int32(len(user_keys))
        valid_ends = bounds[valid_users + 1]
    keys = np.concatenate([user_keys, item_keys])
    events = np.flatnonzero(training)
    pool = np.unique(items[events])
    if not len(valid_users) or len(pool) < 2:
        raise DataError("There are too few events: it takes two items, and a user with two events.")

    schema = Schema(columns=(user_column, item_column), header=source.supplied_header)
    if with_history:
        history = Column(name="history", role="list", whole=item_column.whole)
        schema = schema.changed(columns=(*schema.columns, history), histories=(("history", item),))

    def examples(who: np.ndarray, what: np.ndarray, ends: np.ndarray, negatives: int) -> Examples:
        past = _windows(items, bounds[who], ends) if with_history else None
        copied = _beside_negatives(schema.layout, who, what, past, negatives)
        return draw_negatives(copied, pool, random)

    def own_examples(events: np.ndarray) -> Shards:
        mine = events[how.world.rank :: how.world.size]
        return Shards.of(examples(users[mine], items[mine], mine, options.negatives))

    def occurrences(events: np.ndarray) -> np.ndarray:
        return np.bincount(np.r_[users[events], items[events]], minlength=len(keys)).astype(float)

    valid = examples(valid_users, valid_items, valid_ends, _VALID_NEGATIVES)
    train = own_examples(events)
    held_out = None
    if len(held := np.flatnonzero(~training)):
        rows = len(held) * (1 + options.negatives)
        held_out = HeldOut(own_examples(held), rows, occurrences(held))
    pairs = valid.singles.astype(np.int64) @ [len(keys), 1]
    touched = np.isin(
        pairs, np.r_[users.astype(np.int64) * len(keys) + items, pairs[: len(valid_users)]]
    )
    weights = np.where(touched, 0, options.negatives / _VALID_NEGATIVES)
    weights[: len(valid_users)] = 1
    if not weights[len(valid_users) :].any():
        raise DataError("Every user has taken every item, so there is nothing to recommend.")

    popularity = np.bincount(item_rows[0], minlength=len(item_keys))
    ranking = np.argsort(-popularity, kind="stable")
    places = np.argsort(ranking)
    known = np.flatnonzero(np.diff(bounds))
    index = KeyIndex.build([user_keys[known]], [not user_column.whole])
    latest = None
    if with_history:
        by_row = known[np.argsort(index.find(user_keys[known], np.array([0, len(known)])))]
        latest = _windows(
            places[items - len(user_keys)], np.r_[0, bounds[by_row]], np.r_[0, bounds[by_row + 1]]
        )
    ids = texts.take(ranking).to_pylist()
    catalogue = Catalogue(
        list(map(int, ids)) if item_column.whole else ids,
        Catalogue.popularity_of(popularity[ranking]),
        index,
        latest,
        _features(table, places[item_rows[-1]], len(ids)) if table else None,
        table.count if table else 0,
    )
    hashed = [not user_column.whole, not item_column.whole]
    vocabulary = Vocabulary(
        keys, occurrences(events), np.array([0, len(user_keys), len(keys)]), hashed
    )
    valid = replace(valid, weights=weights.astype(np.float32))
    return Dataset(
        schema,
        vocabulary,
        train,
        valid,
        len(events) * (1 + options.negatives),
        1 / (1 + options.negatives),
        how.world,
        repr([*(part.checksum() for part in parts), zlib.crc32(catalogue.encoded), how.world.size]),
        catalogue=catalogue,
        held_out=held_out,
    )
