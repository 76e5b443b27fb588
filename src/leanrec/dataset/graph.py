"""The interest graph: which items people take close together."""

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Ragged
from leanrec.kernels.ids.hashing import crossed

_CONTEXT = 4


def _lists_by(owners: np.ndarray, items: np.ndarray) -> Ragged:
    return Ragged.of(items[np.argsort(owners, kind="stable")], np.bincount(owners))


def histories_of(dataset: Dataset) -> list[tuple[int, Ragged]]:
    """The first shard's histories as codes, with the vocabulary that each kind is in.

    A log with none implies some, in its two columns with the most IDs: a user's are the items of
    their positive rows, and an item's are its users.
    """
    schema = dataset.schema
    vocabs = schema.layout.vocabs
    rows = dataset.train.load(0)
    if schema.layout.histories:
        return [(vocabs[at], Ragged(*rows.field(at))) for at, _ in schema.layout.histories]
    fields = [schema.field_of(one.name) for one in schema.columns if one.role == "categorical"]
    if len(fields) < 2:
        return []
    *_, item, user = sorted(fields, key=lambda field: dataset.vocabulary.sizes[vocabs[field]])
    positive = dataset.objective.high(rows.labels) > 0
    users, items = (np.asarray(rows.field(field))[positive] for field in (user, item))
    return [(vocabs[item], _lists_by(users, items)), (vocabs[user], _lists_by(items, users))]


def _new_events(histories: Ragged, places: np.ndarray) -> np.ndarray:
    """Where each event first stands, in histories that repeat it once for every later row.

    Rows name no user, so an event is known by its item and the few before it. The longest
    histories may have been cut, and then their first items lack that context and are passed over.
    """
    items = histories.items.astype(np.int64)
    lengths = np.diff(histories.offsets)
    marks = items
    for back in range(1, _CONTEXT + 1):
        marks = crossed(marks, np.where(places >= back, np.roll(items, back), -1))
    longest = lengths.max(initial=0)
    cut = np.repeat((lengths == longest) & (longest > 2 * _CONTEXT), lengths) & (places < _CONTEXT)
    whole = np.flatnonzero(~cut)
    return whole[np.unique(marks[whole], return_index=True)[1]]


def interest_graph(
    histories: Ragged, items: int, window: int = 2, neighbours: int = 8
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's most frequent neighbours within `window` places, and how often each was one.

    Both are `[items, neighbours]`. A count of 0 marks a place that no neighbour fills.
    """
    lengths = np.diff(histories.offsets)
    places = np.arange(len(histories.items)) - np.repeat(histories.offsets[:-1], lengths)
    events = _new_events(histories, places)
    pairs = []
    for back in range(1, window + 1):
        later = events[places[events] >= back]
        one, other = (histories.items[at].astype(np.int64) for at in (later, later - back))
        pairs += [(one * items + other)[one != other], (other * items + one)[one != other]]
    distinct, counts = np.unique(np.concatenate(pairs), return_counts=True)
    item, neighbour = np.divmod(distinct, items)
    # Most counts tie at 1. The tie goes to the rarer neighbour, which says more about the item.
    order = np.lexsort((np.bincount(item, counts, items)[neighbour], -counts, item))
    rank = np.arange(len(order)) - np.searchsorted(item, item[order])
    order = order[rank < neighbours]
    rank = rank[rank < neighbours]
    found = np.zeros((items, neighbours), np.int64)
    weights = np.zeros((items, neighbours), np.float32)
    found[item[order], rank] = neighbour[order]
    weights[item[order], rank] = counts[order]
    return found, weights
