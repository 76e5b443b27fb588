"""Which of a log's time columns says when each row happened.

A log may also hold when its user signed up or its item came out. Holding out the latest rows by one
of those would hold out whole users or items.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from leanrec.dataset.scan import Scanned
from leanrec.features import names
from leanrec.features.schema import Column

_EVENT_WORDS = {"event", "click", "impression", "request", "session", "visit", "search", "query"}
_EVENT_WORDS |= {"view", "pageview", "order", "transaction", "log", "logged", "served", "shown"}
_OTHER_WORDS = {"signup", "sign", "signed", "register", "registered", "registration", "reg"}
_OTHER_WORDS |= {"join", "joined", "birth", "birthday", "birthdate", "born", "dob", "since"}
_OTHER_WORDS |= {"release", "released", "publish", "published", "upload", "uploaded", "launch"}
_OTHER_WORDS |= {"expiry", "expires", "expiration", "due", "first", "last", "previous", "prev"}
_MOST_MISSING = 0.01
_MANY_IDS = 24
_ROWS = 500_000


def _belongs_to(moments: np.ndarray, ids: np.ndarray) -> bool:
    """Whether each of many IDs that come back always comes with the same moment."""
    distinct = np.count_nonzero(np.bincount(ids))
    repeats = len(ids) - distinct
    if distinct <= _MANY_IDS or repeats < len(ids) / 10:
        return False
    usual = np.zeros(int(ids.max()) + 1)
    usual[ids] = moments
    return bool(np.count_nonzero(usual[ids] != moments) < repeats / 50)


def _speaks_of_events(name: str) -> bool:
    return bool(_EVENT_WORDS & set(names.words(name)))


def event_time(columns: Mapping[str, Scanned], features: Sequence[Column]) -> str | None:
    """The time column that puts the rows in the order in which they happened, if one does."""
    lasting = [
        columns[feature.name].codes[:_ROWS]
        for feature in features
        if feature.role == "categorical" and not _speaks_of_events(feature.name)
    ]
    merits = {}
    for feature in features:
        name = feature.name
        if feature.role != "time" or _OTHER_WORDS & set(names.words(name)):
            continue
        moments = feature.values(columns[name].cells)[columns[name].codes]
        if np.isnan(moments).mean() >= _MOST_MISSING:
            continue
        moments = np.nan_to_num(moments[:_ROWS])
        named = _speaks_of_events(name)
        if not named and any(_belongs_to(moments, ids) for ids in lasting):
            continue
        if len(columns[name].keys) > 1:
            steps = np.diff(moments)
            in_order = min(np.mean(steps < 0), np.mean(steps > 0)) < 0.01
            # A day that is known ahead, as of a delivery, is coarser than the moment of the row.
            merits[name] = named, in_order, len(columns[name].keys)
    return max(merits, key=merits.__getitem__, default=None)
