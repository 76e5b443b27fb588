"""Test AUC of the default `leanrec train` at several budgets, as the mean of three seeds.

    python benchmarks/budgets.py DATA RESULTS [TASK ...]

Models that are already in the folder RESULTS are not trained again.
"""

import statistics
import sys
from pathlib import Path

import pandas as pd
from command import Targets, auc, table, train

import leanrec

TARGETS = [
    ("frappe", 24_000, 0.980),
    ("frappe", 40_000, 0.9863),
    ("frappe", 64_000, 0.983),
    ("frappe", None, 0.986),
    ("ml1m", 8_000, 0.895),
    ("ml1m", 16_000, 0.9048),
    ("ml1m", 20_000, 0.900),
    ("ml1m", 40_000, 0.904),
    ("ml1m", None, 0.9075),
    ("beauty", 64_000, 0.863),
    ("beauty", 128_000, 0.845),
]


def new_pairs(folder, model):
    """The AUC on the test rows whose user and item were never together in training."""
    pairs = pd.read_parquet(folder / "train.parquet")[["user", "item"]].drop_duplicates()
    rows = pd.read_parquet(folder / "test.parquet").merge(pairs, how="left", indicator=True)
    return leanrec.load(model).evaluate(rows[rows["_merge"] == "left_only"])["auc"]


def measure(data, results, tasks, targets):
    for name, budget, target in TARGETS:
        if tasks and name not in tasks:
            continue
        models = [results / f"{name}-{budget}-{seed}.leanrec" for seed in range(3)]
        for seed, model in enumerate(models):
            if not model.exists():
                train(data / name, model, "--seed", seed, *["--budget", budget] * bool(budget))
        aucs = [auc(model, data / name / "test.parquet") for model in models]
        size = max(model.stat().st_size for model in models)
        targets.at_most(size, budget or size)
        mean, wanted = targets.at_least(statistics.mean(aucs), target, ".4f")
        fresh = [new_pairs(data / name, model) for model in models if name == "frappe"]
        yield (
            name,
            f"{budget:,}" if budget else "none",
            f"{size:,}",
            f"{mean} ± {statistics.stdev(aucs):.4f}",
            wanted,
            f"{statistics.mean(fresh):.4f}" if fresh else "",
        )


if __name__ == "__main__":
    data, results, targets = *map(Path, sys.argv[1:3]), Targets()
    results.mkdir(parents=True, exist_ok=True)
    headings = ["Data", "Budget", "Largest file", "Test AUC", "Target", "On new pairs"]
    table("Sizes are in bytes", headings, measure(data, results, sys.argv[3:], targets))
    targets.exit()
