"""Test recall and NDCG of the default recommender, as the mean of three seeds, beside its peers.

    python benchmarks/recommending.py DATA RESULTS PEER_PYTHON [TASK ...]

Models and peers' figures that are already in the folder RESULTS are not made again.
"""

import json
import sys
from pathlib import Path

import numpy as np
from command import Targets, leanrec, run, table

TASKS = {  # k, and the least recall and NDCG at each budget
    "beauty_next": (10, {256_000: (0.098, 0.056), None: (0.105, 0.060)}),
    "ml1m_next": (10, {160_000: (0.285, 0.160), None: (0.305, 0.175)}),
    "gowalla": (20, {1_000_000: (0.178, 0.145), None: (0.188, 0.156)}),
}


def remembered(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def trained(folder, model, k, budget, seed):
    events = folder / "train.parquet"
    flags = ["--user=user_id", "--item=item_id", "--no-users", f"--seed={seed}", "--out", model]
    flags += ["--time=position"] * (folder.name != "gowalla") + ["--budget", budget] * bool(budget)
    seconds = leanrec("train", events, *flags).seconds
    line = ["evaluate", model, folder / "test.parquet", "--events", events, "-k", k, "--json"]
    return json.loads(leanrec(*line).out) | {"seconds": seconds, "bytes": model.stat().st_size}


def measure(folder, results, peer, targets):
    k, budgets = TASKS[folder.name]
    names = f"recall@{k}", f"ndcg@{k}"
    for budget, least in budgets.items():
        runs = []
        for seed in range(3):
            model = results / f"{folder.name}-{budget}-{seed}.leanrec"
            make = lambda m=model, b=budget, s=seed: trained(folder, m, k, b, s)  # noqa: E731
            runs.append(remembered(model.with_suffix(".json"), make))
        size = max(one["bytes"] for one in runs)
        targets.at_most(size, budget or size)
        figures = np.array([[one[name] for name in names] for one in runs])
        cells = [
            targets.at_least(*pair, ".4f") for pair in zip(figures.mean(0), least, strict=True)
        ]
        spreads = figures.std(0, ddof=1)
        yield (
            f"leanrec, {budget // 1000:,} KB" if budget else "leanrec, no budget",
            *(f"{mean} ± {spread:.4f}" for (mean, _), spread in zip(cells, spreads, strict=True)),
            " / ".join(wanted for _, wanted in cells),
            f"{size:,}",
            targets.at_most(max(one["seconds"] for one in runs), 600, ".0f")[0],
        )
    line = [peer, Path(__file__).with_name("peer_implicit.py"), folder, k, "quality"]
    peers = remembered(results / f"{folder.name}.json", lambda: json.loads(run(*line).out))
    peers["Popular items"] = [runs[0]["popular"][name] for name in names]
    for name, figures in peers.items():
        yield name, *(f"{figure:.4f}" for figure in figures), "", "", ""


if __name__ == "__main__":
    data, results, targets = *map(Path, sys.argv[1:3]), Targets()
    results.mkdir(parents=True, exist_ok=True)
    for task in sys.argv[4:] or TASKS:
        headings = ["", "Recall", "NDCG", "Target", "Largest file", "Most seconds"]
        rows = measure(data / task, results, sys.argv[3], targets)
        table(f"{task}, at {TASKS[task][0]}", headings, rows)
    targets.exit()
