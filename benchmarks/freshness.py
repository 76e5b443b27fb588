"""Generated logs whose items come and go, as the mean of three seeds: news, and daily updates.

python benchmarks/freshness.py
"""

import tempfile

import numpy as np
from command import Targets, table

import leanrec
from leanrec.dataset.events.synthetic import START, news_log

OPTIONS = {"user": "user", "item": "item", "time": "time", "no_users": True, "quiet": True}


def most_read(recent, earlier, later):
    """Recall@10 of the most read `recent` items, less each user's `earlier` ones."""
    ranking = recent.item.value_counts().index
    seen = earlier.groupby("user").item.agg(set)
    recalls = []
    for user, items in later.groupby("user").item.agg(set).items():
        own = seen.get(user, set())
        best = [item for item in ranking[: 10 + len(own)] if item not in own][:10]
        recalls.append(len(items.intersection(best)) / len(items))
    return np.mean(recalls)


def news(seed):
    """Three days of clicks on articles that go stale in three hours, and the next hour's."""
    log = news_log(8000, 73, 1500, 20, 3, seed).to_pandas()
    hours = (log.time - START) // 3600
    earlier, later = log[hours < 72], log[hours == 72]
    model = leanrec.train(earlier, **OPTIONS, seed=seed, budget="100KB")
    own = model.evaluate(later, events=earlier)["recall@10"]
    return most_read(earlier, earlier, later), most_read(log[hours == 71], earlier, later), own


def daily(seed):
    """Two weeks of items that fade in five days, seven more days, and the day after."""
    log = news_log(8000, 22 * 24, 250, 4, 120, seed).to_pandas()
    days = (log.time - START) // 86_400
    earlier, later = log[days < 21], log[days == 21]
    with tempfile.TemporaryDirectory() as state:
        first = leanrec.train(log[days < 14], **OPTIONS, seed=seed, checkpoint=state)
        for day in range(14, 21):
            updated = leanrec.update(state, log[days == day], quiet=True)
    anew = leanrec.train(earlier, **OPTIONS, seed=seed)
    recalls = [one.evaluate(later, events=earlier)["recall@10"] for one in (first, anew, updated)]
    return most_read(log[days == 20], earlier, later), *recalls


if __name__ == "__main__":
    targets = Targets()
    ever, recent, own = np.mean([news(seed) for seed in range(3)], 0)
    cells = f"{ever:.4f}", f"{recent:.4f}", targets.at_least(own, recent, ".4f")[0]
    table("News: recall@10", ["Most read ever", "Most read in the last hour", "leanrec"], [cells])
    recent, first, anew, updated = np.mean([daily(seed) for seed in range(3)], 0)
    cells = (
        *(f"{x:.4f}" for x in (recent, first, anew, updated)),
        *targets.at_least(updated / anew, 0.97),
    )
    headings = [
        "Yesterday's most taken",
        "Never updated",
        "Trained anew",
        "Updated",
        "Share",
        "Target",
    ]
    table("Seven daily updates: recall@10", headings, [cells])
    targets.exit()
