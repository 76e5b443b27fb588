"""Peak memory and time of one epoch of the retriever under `--memory 2GB`, on generated events.

    python benchmarks/events_memory.py FOLDER [MILLIONS ...] [--flag=value ...]

The logs are written to FOLDER as Parquet, unless they are there already. Flags go to `train`.
If it chooses a half-life, an epoch has as few as a tenth of the old events. `--half-life=0` takes
them all.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from command import Targets, leanrec, table

TOPICS = 500
TOPIC_ITEMS = 200
EVENTS_PER_USER = 40
START_MS = 1_700_000_000_000
MONTH_MS = 30 * 24 * 3600 * 1000
OPTIONS = "--user user --item item --time time --memory 2GB --budget 20MB --model retriever"
ONE_EPOCH = "--dim 32 --epochs 1 --effort low"


def million(part, millions):
    """One of a month's files, in the order of time. So a user's events are in all of the files.

    Some users are far busier than others. Each has two topics, whose first items are popular.
    """
    random = np.random.default_rng([part, millions])
    rows = 10**6
    users = (millions * rows // EVENTS_PER_USER * random.random(rows) ** 2).astype(np.int64)
    favourites = (users * np.where(random.random(rows) < 0.5, 7919, 104_729) >> 3) % TOPICS
    topics = np.where(random.random(rows) < 0.8, favourites, random.integers(TOPICS, size=rows))
    items = topics * TOPIC_ITEMS + (TOPIC_ITEMS * random.random(rows) ** 2).astype(np.int64)
    times = START_MS + (part + np.sort(random.random(rows))) * MONTH_MS / millions
    return pa.table({"user": users, "item": items, "time": times.astype(np.int64)})


def write(folder, millions):
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(millions):
        if not (path := folder / f"{part:03}.parquet").exists():
            pq.write_table(million(part, millions), path, use_dictionary=False)


def measure(folder, sizes, flags, targets):
    model = folder / "model"
    for millions in sizes:
        log = folder / f"events-{millions}"
        with ProcessPoolExecutor(1) as writer:  # a child's peak starts from its parent's
            writer.submit(write, log, millions).result()
        run = leanrec("train", log, *OPTIONS.split(), *ONE_EPOCH.split(), *flags, "--out", model)
        figures = json.loads(leanrec("inspect", model, "--json").out)["validation"]
        yield (
            f"{millions}M",
            f"{millions * 10**6 // EVENTS_PER_USER:,}",
            *targets.at_most(run.peak_bytes / 1e9, 2),
            f"{run.seconds:.0f}",
            f"{figures['recall@10']:.4f}",
            f"{figures['popular_recall@10']:.4f}",
        )


if __name__ == "__main__":
    flags = [word for word in sys.argv[2:] if word.startswith("--")]
    sizes = [int(word) for word in sys.argv[2:] if word not in flags] or [5, 20, 100]
    targets = Targets()
    headings = ["Events", "Users", "Peak GB", "At most", "Seconds", "Recall@10", "Popular items'"]
    table("The whole command", headings, measure(Path(sys.argv[1]), sizes, flags, targets))
    targets.exit()
