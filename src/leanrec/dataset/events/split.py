"""Which events a retriever is validated on, and how."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leanrec.dataset.events.blocks import Blocks, Events, Mask
from leanrec.dataset.events.log import EventLog
from leanrec.errors import DataError
from leanrec.features.examples import Ragged
from leanrec.kernels.ids.hashing import MISSING
from leanrec.runtime.recommending.item_table import no_lists
from leanrec.runtime.recommending.ranking import Askers, Trial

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


@dataclass(frozen=True)
class Rules:
    """What each event is good for."""

    ordered: bool
    repeats: bool
    all_fresh: bool = False
    """Whether events that an earlier run has learned may be asked for too."""

    def used(self, events: Events) -> np.ndarray:
        """In a history. A set holds each item once."""
        return events.firsts | (self.ordered or self.repeats)

    def targets(self, events: Events) -> np.ndarray:
        """To be predicted. Without repeats, that is a user's first event with each item."""
        return (events.firsts | self.repeats) & (events.weights > 0)

    def fresh(self, events: Events) -> np.ndarray:
        return events.fresh | self.all_fresh

    def askable(self, events: Events) -> np.ndarray:
        """The fresh targets that other events of their user can predict."""
        found = self.targets(events) & self.fresh(events)
        if not self.ordered:
            return found & (_counts(events, self.used(events))[events.users] > 1)
        found[events.bounds[:-1]] = False
        return found


class Split(NamedTuple):
    """The held-out events, and the validation's queries, shuffled, with their weights."""

    rules: Rules
    held: Mask
    trial: Trial
    weights: np.ndarray
    note: str
    """What was held out, for the user."""


class _Queries(NamedTuple):
    held: Mask
    histories: Ragged
    wanted: Ragged
    weights: np.ndarray
    note: str


def _counts(events: Events, mask: np.ndarray) -> np.ndarray:
    """How many of each user's events are in the mask."""
    return np.diff(np.r_[0, np.cumsum(mask)][events.bounds])


def _lasts(events: Events, mask: np.ndarray) -> np.ndarray:
    """The last of each user's events in the mask."""
    places, offsets = Ragged(np.arange(len(mask)), events.bounds).where(mask)
    lasts = np.zeros_like(mask)
    lasts[places[offsets[1:][np.diff(offsets) > 0] - 1]] = True
    return lasts


def _by_clock(blocks: Blocks, rules: Rules, usable: Mask, most: int) -> tuple[Mask, Mask] | None:
    """The latest events and the usable ones of those, if there are enough."""
    fresh = 0
    latest = np.empty(0)
    for events in blocks:
        assert events.moments is not None
        moments = events.moments[rules.fresh(events)]
        fresh += len(moments)
        latest = np.r_[latest, moments]
        if len(latest) > 2 * most:
            latest = np.partition(latest, -2 * most)[-2 * most :]
    count = max(_LATEST * fresh, min(_MOST_HELD * fresh, _LEAST_QUERIES), 1)
    start = np.sort(latest)[-int(min(count, 2 * most))]
    held = Mask.of(blocks, lambda events: rules.fresh(events) & (events.moments >= start))
    asked = Mask(blocks, (held[at] & usable[at] for at in range(len(blocks))))
    return (held, asked) if held.count <= _MOST_TIED * fresh and asked.count >= _ENOUGH else None


def _next_events(log: EventLog, rules: Rules, most: int, random: np.random.Generator) -> _Queries:
    """Each query is one event, after those of its user that come before it."""
    assert log.time
    blocks = log.blocks
    usable = Mask.of(blocks, rules.askable)
    if latest := _by_clock(blocks, rules, usable, most) if log.has_clock else None:
        asked = latest[1].draw(most, random)
    else:
        lasts = Mask(blocks, (_lasts(events, usable[at]) for at, events in enumerate(blocks)))
        # Where users have but two events, training needs some of them too.
        spare = usable.count - lasts.count > lasts.count // 2
        asked = lasts.draw(min(most, -(-lasts.count // (1 if spare else 3))), random)
    users, owners = np.unique(blocks.owners(asked), return_inverse=True)
    events, places = blocks.of_users(users)
    asked = np.searchsorted(places, asked)
    if latest:
        held = latest[0]
        note = f"Held out the latest {held.count:,} events by {log.time.name!r}."
    else:
        held = Mask.at(blocks, places[np.arange(len(events)) >= np.sort(asked)[events.users]])
        note = f"Held out the last event by {log.time.name!r} of {len(asked):,} users."
    histories = Ragged.of_slices(events.items, events.bounds[owners], asked)
    wanted = Ragged(events.items[asked], np.arange(len(asked) + 1))
    return _Queries(held, histories, wanted, events.weights[asked], note)


def _parts_of_sets(log: EventLog, rules: Rules, most: int, random: np.random.Generator) -> _Queries:
    """Some of the items of up to half of the users are predicted from their others."""
    able = np.concatenate([_counts(events, rules.askable(events)) > 0 for events in log.blocks])
    users = random.permutation(np.flatnonzero(able))[: min(most, -(-able.sum() // 2))]
    events, places = log.blocks.of_users(np.sort(users))
    used = rules.used(events)
    usable = random.permutation(np.flatnonzero(rules.askable(events)))
    usable = usable[np.argsort(events.users[usable], kind="stable")]
    owners = events.users[usable]
    ranks = np.arange(len(usable)) - np.searchsorted(owners, owners)
    held = np.zeros(len(events), bool)
    held[usable[ranks < np.maximum(_counts(events, used)[owners] // _SET_SHARE, 1)]] = True
    asked = random.permutation(len(users))
    items = Ragged(events.items, events.bounds)
    weights = np.bincount(events.users[held], events.weights[held], len(users))
    return _Queries(
        Mask.at(log.blocks, places[held]),
        items.where(used & ~held).take(asked),
        items.where(held).take(asked),
        (weights / _counts(events, held))[asked],
        f"Held out a fifth of the items of {len(asked):,} users, at random.",
    )


def _given_events(log: EventLog, rules: Rules, most: int, random: np.random.Generator) -> _Queries:
    """The events of --valid are predicted from all that their users have in the log."""
    assert log.valid is not None
    chosen = random.permutation(np.unique(log.valid.users))[:most]
    users, asked = np.unique(chosen, return_inverse=True)
    events, _ = log.blocks.of_users(users)
    picks = np.flatnonzero(np.isin(log.valid.users, users))
    owners = np.searchsorted(users, log.valid.users[picks])
    items = log.valid.items[picks[np.argsort(owners, kind="stable")]]
    return _Queries(
        Mask.at(log.blocks, np.empty(0, np.int64)),
        Ragged(events.items, events.bounds).where(rules.used(events)).take(asked),
        Ragged.of(items, np.bincount(owners, minlength=len(users))).take(asked),
        np.ones(len(asked)),
        f"Validating on {len(asked):,} users' later events.",
    )


def has_enough_fresh_events(log: EventLog) -> bool:
    """Whether an update's own events can validate it."""
    users = 0
    for events in log.blocks:
        counts = _counts(events, events.fresh & events.firsts & (events.weights > 0))
        users += int(np.sum((counts > 0) & (np.diff(events.bounds) > 1)))
    return users >= 2 * _ENOUGH


def _most_queries(log: EventLog) -> int:
    most = int(np.clip(_SCORED // len(log.ids), _LEAST_QUERIES, _MOST_QUERIES))
    if not log.streams:
        return most
    # A query's history is in memory. A typical event's user has a longer one than a typical user.
    lengths = log.blocks.lengths().astype(float)
    typical = lengths @ lengths / lengths.sum()
    return int(np.clip(log.allowance.window / typical, 2 * _ENOUGH, most))


def _can_learn(blocks: Blocks, rules: Rules, held: Mask) -> bool:
    """Whether there are two items and a user with two events, beside those that are held out."""
    items: set[int] = set()
    longest = 0
    for at, events in enumerate(blocks):
        if len(left := events.items[~held[at]]):
            items |= {left.min(), left.max()}
        longest = max(longest, _counts(events, rules.used(events) & ~held[at]).max())
        if len(items) > 1 and longest > 1:
            return True
    return False


def split(log: EventLog, repeats: bool, seed: int, all_fresh: bool = False) -> Split:
    """The latest events if there is a clock, or else users' last ones, or else parts of sets."""
    rules = Rules(log.time is not None, repeats, all_fresh)
    if not repeats:
        share = 1 - sum(int(events.firsts.sum()) for events in log.blocks) / log.blocks.rows
        if share > _MANY_REPEATS:
            note = "%s of the events repeat an item. To recommend those too, give --repeats."
            _log.info(note, f"{share:.0%}")
    choose = _next_events if log.time else _parts_of_sets
    choose = choose if log.valid is None else _given_events
    queries = choose(log, rules, _most_queries(log), np.random.default_rng(seed))
    count = len(queries.weights)
    if not count or not _can_learn(log.blocks, rules, queries.held):
        raise DataError(
            "There are too few events: it takes two items, a user with two events to learn from, "
            "and a further event of a known user to validate on."
        )
    seen = no_lists(count) if repeats else queries.histories.sorted(distinct=True)
    askers = Askers(np.full(count, MISSING), queries.histories)
    trial = Trial(askers, queries.wanted.sorted(distinct=True), seen)
    return Split(rules, queries.held, trial, queries.weights, queries.note)
