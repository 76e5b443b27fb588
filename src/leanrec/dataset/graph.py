"""The interest graph: which items people take close together."""

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.kernels.ids.hashing import crossed

_CONTEXT = 4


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
