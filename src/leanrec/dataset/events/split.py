"""Which events a retriever is validated on, and how."""

import logging
from typing import NamedTuple

import numpy as np

from leanrec.dataset.events.log import EventLog
from leanrec.errors import DataError
from leanrec.features.examples import Ragged
from leanrec.kernels.ids.hashing import MISSING
from leanrec.runtime.events import first_times
from leanrec.runtime.item_table import no_lists
from leanrec.runtime.ranking import Askers, Trial

_MOST_QUERIES = 10_000
_LEAST_QUERIES = 2000
_SCORED = 500_000_000  # pairs of a query and an item, in one validation
_LATEST = 0.05  # of the events, that are held out by the clock
_MOST_HELD = 0.2  # of a short log
_MOST_TIED = 0.3  # of the events: a clock that ticks more slowly is of no use
_ENOUGH = 100  # queries, for a hold-out by the clock
_SET_SHARE = 5  # one in so many of a user's items is held out of a set
_MANY_REPEATS = 0.25

_log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Masks of the log's events, and the validation's queries, shuffled, with their weights."""

    used: np.ndarray
    """In a history. A set holds each item once."""
    targets: np.ndarray
    """To be predicted, which without repeats only the first of a user's events with an item is."""
    held: np.ndarray
    trial: Trial
    weights: np.ndarray
    note: str
    """What was held out, for the user."""


def _places(log: EventLog, mask: np.ndarray) -> Ragged:
    """The places of each user's events in the mask."""
    return Ragged(np.arange(len(mask)), log.bounds).where(mask)


def _by_clock(log: EventLog, usable: np.ndarray, most: int) -> np.ndarray | None:
    """A mask of the latest events, if enough of them can be predicted."""
    assert log.moments is not None
    moments = log.moments[log.fresh]
    count = max(_LATEST * len(moments), min(_MOST_HELD * len(moments), _LEAST_QUERIES), 1)
    count = int(min(count, 2 * most))
    held = log.fresh & (log.moments >= np.partition(moments, -count)[-count])
    fits = held.sum() <= _MOST_TIED * len(moments) and np.sum(held & usable) >= _ENOUGH
    return held if fits else None


def _next_events(
    log: EventLog, targets: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, str]:
    """The events to hold out, the places of those that are asked for, and a note."""
    assert log.time
    usable = targets & log.fresh & (np.arange(len(targets)) > log.bounds[log.users])
    if log.has_clock and (held := _by_clock(log, usable, most)) is not None:
        note = f"Held out the latest {held.sum():,} events by {log.time.name!r}."
        return held, random.permutation(np.flatnonzero(held & usable))[:most], note
    places, offsets = _places(log, usable)
    lasts = places[offsets[1:][np.diff(offsets) > 0] - 1]
    # Where users have but two events, training needs some of them too.
    spare = np.sum(usable) - len(lasts) > len(lasts) // 2
    asked = random.permutation(lasts)[: min(most, -(-len(lasts) // (1 if spare else 3)))]
    starts = log.bounds[1:].copy()
    starts[log.users[asked]] = asked
    note = f"Held out the last event by {log.time.name!r} of {len(asked):,} users."
    return np.arange(len(targets)) >= starts[log.users], asked, note


def _parts_of_sets(
    log: EventLog, used: np.ndarray, targets: np.ndarray, most: int, random: np.random.Generator
) -> np.ndarray:
    """A mask of some of the items of up to half of the users."""
    sizes = np.bincount(log.users[used], minlength=len(log.user_keys))
    usable = np.flatnonzero(targets & log.fresh & (sizes[log.users] > 1))
    users = np.unique(log.users[usable])
    users = random.permutation(users)[: min(most, -(-len(users) // 2))]
    usable = random.permutation(usable[np.isin(log.users[usable], users)])
    usable = usable[np.argsort(log.users[usable], kind="stable")]
    owners = log.users[usable]
    ranks = np.arange(len(usable)) - np.searchsorted(owners, owners)
    held = np.zeros(len(used), bool)
    held[usable[ranks < np.maximum(sizes[owners] // _SET_SHARE, 1)]] = True
    return held


def has_enough_fresh_events(log: EventLog) -> bool:
    """Whether an update's own events can validate it."""
    usable = log.fresh & (np.diff(log.bounds)[log.users] > 1) & (log.weights > 0)
    return len(np.unique(log.users[usable & first_times(log.users, log.items)])) >= 2 * _ENOUGH


def split(log: EventLog, repeats: bool, seed: int) -> Split:
    """The latest events if there is a clock, or else users' last ones, or else parts of sets."""
    random = np.random.default_rng(seed)
    everything = np.ones(len(log.items), bool)
    firsts = everything if repeats else first_times(log.users, log.items)
    if firsts.mean() < 1 - _MANY_REPEATS:
        share = f"{1 - firsts.mean():.0%}"
        _log.info("%s of the events repeat an item. To recommend those too, give --repeats.", share)
    used = everything if log.time else firsts
    targets = firsts & (log.weights > 0)
    most = int(np.clip(_SCORED // len(log.ids), _LEAST_QUERIES, _MOST_QUERIES))
    held = ~everything
    if log.time and log.valid is None:
        held, asked, note = _next_events(log, targets, most, random)
        places = Ragged.of_slices(np.arange(len(used)), log.bounds[log.users[asked]], asked)
        wanted = Ragged(log.items[asked], np.arange(len(asked) + 1))
        weights = log.weights[asked]
    else:
        if log.valid is None:
            held = _parts_of_sets(log, used, targets, most, random)
            users, items, weights = log.users[held], log.items[held], log.weights[held]
        else:
            users, items = log.valid
            weights = np.ones(len(users))
        counts = np.bincount(users, minlength=len(log.user_keys))
        asked = random.permutation(np.flatnonzero(counts))[:most]
        note = f"Held out a fifth of the items of {len(asked):,} users, at random."
        note = note if log.valid is None else f"Validating on {len(asked):,} users' later events."
        wanted = Ragged.of(items[np.argsort(users, kind="stable")], counts).take(asked)
        places = _places(log, used & ~held).take(asked)
        weights = np.bincount(users, weights, len(counts))[asked] / counts[asked]
    trained = np.bincount(log.users[used & ~held], minlength=1)
    if not len(asked) or trained.max() < 2 or len(np.unique(log.items[~held])) < 2:
        raise DataError(
            "There are too few events: it takes two items, a user with two events to learn from, "
            "and a further event of a known user to validate on."
        )
    histories = Ragged(log.items[places.items], places.offsets)
    seen = no_lists(len(asked)) if repeats else histories.sorted(distinct=True)
    askers = Askers(np.full(len(asked), MISSING), histories)
    trial = Trial(askers, wanted.sorted(distinct=True), seen)
    return Split(used, targets, held, trial, weights, note)
