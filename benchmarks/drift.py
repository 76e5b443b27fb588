"""`update` on day two beside training anew on both days, on a generated log that drifts.

    python benchmarks/drift.py

Each day a fifth of the users and items are replaced by new ones, and every item's appeal moves.
The models are tested on more rows of day two. In the sparse log, one day is barely enough to learn
how users and items interact.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from command import Targets, auc, leanrec, table

ROWS, BUDGET = 400_000, "60KB"
LOGS = {"dense": (2_500, 1_000), "sparse": (6_000, 2_000)}  # users and items


def day(number, rows, seed, users, items):
    world, random = np.random.default_rng(1), np.random.default_rng([number, seed])
    ids, vectors, logit = {}, [], np.full(rows, -1.0)
    for name, count, moves in (("user", users, 0), ("item", items, 0.3), ("slot", 20, 0.1)):
        traits, ranks = world.normal(size=(2 * count, 6)), world.permutation(count)
        drawn = ranks[(count * random.random(rows) ** 2).astype(int)]
        drawn += count * ((drawn < number * count // 5) & (name != "slot"))
        logit += 0.6 * traits[drawn, 0] + moves * number * traits[drawn, 1]
        ids[name] = np.char.add(name[0], drawn.astype(str))
        vectors.append(traits[drawn, 2:])
    logit += 0.4 * (vectors[0] * vectors[1]).sum(1)
    return pa.table({"label": random.random(rows) < 1 / (1 + np.exp(-logit)), **ids})


def measure(folder, log, targets):
    one, two, valid, test = (folder / f"{name}.parquet" for name in ("one", "two", "valid", "test"))
    days = (0, ROWS, 0), (1, ROWS, 0), (1, ROWS // 10, 1), (1, ROWS, 2)
    for path, which in zip((one, two, valid, test), days, strict=True):
        pq.write_table(day(*which, *LOGS[log]), path)
    for method in ("auto", "dhe"):
        models, state = (
            [folder / name for name in ("stale", "updated", "anew")],
            folder / (log + method),
        )
        options = ["--label=label", "--embedding", method, "--budget", BUDGET]
        leanrec("train", one, *options, "--checkpoint", state, "--out", models[0])
        update = leanrec("update", state, two, "--valid", valid, "--out", models[1])
        anew = leanrec("train", one, two, *options, "--valid", valid, "--out", models[2])
        stale, updated, fresh = (auc(model, test) for model in models)
        yield (
            log,
            method,
            f"{stale:.4f}",
            f"{fresh:.4f}",
            *targets.at_least(updated, fresh - 0.003, ".4f"),
            *targets.at_most(update.seconds / anew.seconds, 0.5),
        )


if __name__ == "__main__":
    targets = Targets()
    headings = [
        "Log",
        "Method",
        "Day one's model",
        "Trained anew",
        "Updated",
        "Target",
        "Share of the time",
        "At most",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        rows = (row for log in LOGS for row in measure(Path(scratch), log, targets))
        table("Test AUC on day two", headings, rows)
    targets.exit()
