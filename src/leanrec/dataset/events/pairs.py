"""Events as examples for a backbone that scores pairs: each event, and sampled items beside it."""

import logging
from dataclasses import replace

import numpy as np

from leanrec.dataset.dataset import Dataset, HeldOut, draw_negatives
from leanrec.dataset.events.log import EventLog
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import ProcessGroup
from leanrec.errors import DataError
from leanrec.features.catalogue import HISTORY_LENGTH, keys_of
from leanrec.features.examples import Examples, Layout, Ragged
from leanrec.options import DataOptions
from leanrec.storage.keyindex import KeyIndex

_VALID_EVENTS = 10_000
_VALID_NEGATIVES = 20

_log = logging.getLogger(__name__)


def copies(options: DataOptions, with_history: bool) -> int:
    """An event becomes an example for each negative too, each with its own copy of the history."""
    return (1 + options.negatives) * (HISTORY_LENGTH // 3 if with_history else 1)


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


def pair_dataset(
    log: EventLog, options: DataOptions, world: ProcessGroup, with_history: bool
) -> Dataset:
    """Without validation events, users' last ones are held out."""
    user_column, item_column = log.schema.columns
    user_keys = log.user_keys
    item_keys = keys_of(item_column, log.ids)
    (whole,) = log.blocks
    users = whole.users
    bounds = whole.bounds
    random = np.random.default_rng(options.seed)
    numbers = whole.items
    if not log.time:
        numbers = numbers[np.lexsort((random.random(len(users)), users))]
    items = numbers + np.int32(len(user_keys))  # an item's code follows all the users'
    training = np.ones(len(users), bool)
    if log.valid is None:
        valid_ends, training = _hold_out(users, items, whole.moments, random)
        valid_users = users[valid_ends]
        valid_items = items[valid_ends]
        which = f"the last by {log.time.name!r}" if log.time else "one at random"
        _log.info("Held out an event of each of %s users: %s.", f"{len(valid_ends):,}", which)
    else:
        picks = random.permutation(np.flatnonzero(log.valid.items >= 0))[:_VALID_EVENTS]
        valid_users = log.valid.users[picks]
        valid_items = log.valid.items[picks] + np.int32(len(user_keys))
        valid_ends = bounds[valid_users + 1]
    keys = np.concatenate([user_keys, item_keys])
    events = np.flatnonzero(training)
    pool = np.unique(items[events])
    if not len(valid_users) or len(pool) < 2:
        raise DataError("There are too few events: it takes two items, and a user with two events.")

    schema = log.schema
    if with_history:
        history = item_column.model_copy(update={"name": "history", "role": "list"})
        schema = schema.changed(
            columns=(*schema.columns, history), histories=(("history", item_column.name),)
        )

    def examples(who: np.ndarray, what: np.ndarray, ends: np.ndarray, negatives: int) -> Examples:
        past = _windows(items, bounds[who], ends) if with_history else None
        copied = _beside_negatives(schema.layout, who, what, past, negatives)
        return draw_negatives(copied, pool, random)

    def own_examples(events: np.ndarray) -> Shards:
        mine = events[world.rank :: world.size]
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

    index = KeyIndex.build([user_keys], [not user_column.whole])
    latest = None
    if with_history:
        by_row = np.argsort(index.find_in(0, user_keys))
        latest = _windows(numbers, np.r_[0, bounds[by_row]], np.r_[0, bounds[by_row + 1]])
    catalogue = log.catalogue(np.bincount(numbers, minlength=len(item_keys)), options.repeats)
    catalogue = replace(catalogue, users=index, histories=latest)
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
        np.array([1 / (1 + options.negatives)]),
        world,
        log.source(world.size),
        catalogue=catalogue,
        held_out=held_out,
    )
