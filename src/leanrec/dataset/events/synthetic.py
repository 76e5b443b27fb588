"""Generated logs of events, with planted tastes: a shop's, and a news site's."""

import numpy as np
import pyarrow as pa

AISLES = (
    *("boots", "books", "candles", "coats", "games", "hats", "jams", "kettles", "lamps", "maps"),
    *("mugs", "paints", "pans", "pens", "rugs", "seeds", "soaps", "teas", "tents", "toys"),
)
START = 1_700_000_000
"""The time at which a news log begins."""

_AISLE_ITEMS = 60


def shop_log(users: int, visits: int, seed: int = 0) -> pa.Table:
    """Columns `user`, `item` and `step`. An item such as `boots-3` is in an aisle.

    A user mostly moves a few items on from the last, and otherwise goes to one of two favourite
    aisles, where the first items are the popular ones.
    """
    random = np.random.default_rng(seed)
    favourites = random.integers(len(AISLES), size=(users, 2))
    aisles, places = np.zeros((2, users, visits), np.int64)
    for step in range(visits):
        stays = random.random(users) < (0.6 if step else 0)
        elsewhere = favourites[np.arange(users), random.integers(2, size=users)]
        popular = (_AISLE_ITEMS * random.random(users) ** 2).astype(np.int64)
        onwards = (places[:, step - 1] + random.integers(1, 5, users)) % _AISLE_ITEMS
        aisles[:, step] = np.where(stays, aisles[:, step - 1], elsewhere)
        places[:, step] = np.where(stays, onwards, popular)
    items = [f"{AISLES[a]}-{p}" for a, p in zip(aisles.ravel(), places.ravel(), strict=True)]
    names = [f"u{user}" for user in np.repeat(np.arange(users), visits)]
    return pa.table({"user": names, "item": items, "step": np.tile(np.arange(visits), users)})


def news_log(
    users: int, hours: int, clicks: int, articles: int, half_life: float, seed: int = 0
) -> pa.Table:
    """Columns `user`, `item` and `time`, with these many `clicks` and new `articles` an hour.

    An article has one of 12 topics and an appeal that halves every `half_life` hours. A user reads
    two topics ten times as readily as the others.
    """
    random = np.random.default_rng(seed)
    count = articles * hours
    born = np.sort(random.uniform(-3 * half_life, hours, count))
    topics = random.integers(12, size=count)
    appeal = random.lognormal(0, 1, count)
    likings = np.ones((users, 12))
    np.put_along_axis(likings, random.integers(12, size=(users, 2)), 10, 1)
    readers = random.integers(users, size=(hours, clicks))
    items = np.zeros_like(readers)
    for hour in range(hours):
        live = np.flatnonzero((born <= hour) & (born > hour - 10 * half_life))
        odds = appeal[live] * np.exp2((born[live] - hour) / half_life)
        summed = np.cumsum(odds * likings[readers[hour]][:, topics[live]], 1)
        items[hour] = live[(summed < summed[:, -1:] * random.random((clicks, 1))).sum(1)]
    seconds = 3600 * (np.arange(hours)[:, None] + np.sort(random.random((hours, clicks)), 1))
    times = START + seconds.astype(np.int64)
    return pa.table({"user": readers.ravel(), "item": items.ravel(), "time": times.ravel()})
