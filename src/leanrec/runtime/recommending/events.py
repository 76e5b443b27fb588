"""Events as arrays: putting them in order, and gathering each user's items."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.features import cells as reading
from leanrec.features import times
from leanrec.features.catalogue import ITEM, USER, Catalogue
from leanrec.features.cells import in_column
from leanrec.features.examples import Ragged
from leanrec.features.schema import Schema
from leanrec.io.sources import Source
from leanrec.kernels.ids.tally import Tally
from leanrec.options import FileOptions

_log = logging.getLogger(__name__)


def in_order(users: np.ndarray, items: np.ndarray, moments: np.ndarray | None) -> np.ndarray:
    """The events user after user, and by time. Of an event's exact copies only the first stays."""
    if moments is None:
        return np.argsort(users, kind="stable")
    order = np.lexsort((moments, users))
    users = users[order]
    moments = moments[order]
    new_moment = np.r_[True, (users[1:] != users[:-1]) | (moments[1:] != moments[:-1])]
    if new_moment.all():
        return order
    return order[first_times(np.cumsum(new_moment), items[order])]


def first_times(groups: np.ndarray, items: np.ndarray) -> np.ndarray:
    """A mask of the places at which an item first stands in its group."""
    pairs = groups.astype(np.int64) * (int(items.max(initial=0)) + 1) + items
    first = np.zeros(len(items), bool)
    first[Tally().add(pairs)[1]] = True
    return first


class Events(NamedTuple):
    """A log's users, as they first appear in it, and the items of each from the oldest on."""

    users: np.ndarray
    """Their keys."""
    ids: pa.Array
    """Their cells, as text."""
    items: Ragged
    """Numbers in the catalogue. Each item that it does not list has a negative one of its own."""
    rows: int

    def of_users(self, keys: np.ndarray) -> Ragged:
        """The items of these users. One who is not in the log has none."""
        tally = Tally()
        tally.add(self.users)
        places = tally.find(keys) % (len(self.users) + 1)
        padded = Ragged(self.items.items, np.append(self.items.offsets, len(self.items.items)))
        return padded.take(places.astype(np.int64))


def read_events(
    rows: Any, schema: Schema, catalogue: Catalogue, dialect: FileOptions, ordered: bool
) -> Events:
    """If they are to be `ordered`, that is by the training log's time column."""
    user, item = (schema.written_as(dialect).columns[at] for at in (USER, ITEM))
    required = [user.name, item.name]
    source = Source(rows, required, dialect, None, schema.header, commas=())
    time = catalogue.time if ordered else None
    if time and not source.has(time.name):
        _log.warning(
            "The events have no column %r: each user's are read as oldest first.", time.name
        )
        time = None
    known_users = Tally()
    ids = [pa.array([], pa.large_string())]
    user_parts = [np.empty(0, np.int32)]
    item_parts = [np.empty(0, np.int64)]
    moment_parts = [np.empty(0)]
    for cells in source.filled_batches([*required, *([time.name] if time else [])], required):
        with in_column(user.name):
            codes, firsts = known_users.add(user.keys(cells[user.name])[0])
        user_parts.append(codes)
        ids.append(reading.text(cells[user.name].take(firsts)).cast(pa.large_string()))
        with in_column(item.name):
            item_parts.append(item.keys(cells[item.name])[0])
        if time:
            day_first = time.day_first if dialect.day_first is None else dialect.day_first
            with in_column(time.name):
                moment_parts.append(times.order(cells[time.name], day_first))
    users = np.concatenate(user_parts)
    keys = np.concatenate(item_parts)
    items = catalogue.places(keys)
    unlisted = items < 0
    items[unlisted] = -1 - np.unique(keys[unlisted], return_inverse=True)[1]
    moments = np.nan_to_num(np.concatenate(moment_parts), nan=-np.inf) if time else None
    order = in_order(users, items - items.min(initial=0), moments) if len(users) else users
    user_keys = known_users.keys()
    lengths = np.bincount(users[order], minlength=len(user_keys))
    return Events(user_keys, pa.concat_arrays(ids), Ragged.of(items[order], lengths), len(users))
