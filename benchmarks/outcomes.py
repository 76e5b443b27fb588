"""Each kind of outcome beside tuned CatBoost and LightGBM, as the mean of three seeds.

    python benchmarks/outcomes.py DATA RESULTS PEER_PYTHON [TASK ...]

`leanrec train` gets only the labels, `--valid`, `--ignore`, `--join` and the budget, and the
ratings `--objective`. Seconds are the processor's, on one thread, and leanrec's are of the whole
command. What is already in the folder RESULTS is not measured again.
"""

import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from command import Targets, run, table
from command import leanrec as command
from outcome_tasks import SPLITS, TASKS, figure, is_loss, splits

import leanrec

SEEDS = range(3)
WANTED = {"clicks": 0.740, "joined": 0.742, "adult": 0.933, "occupation": 1.82, "protein": 0.875}
"""The other tasks must be as good as their best peer."""
ALONE = {("four", "is_click"): "clicks"}


def kept(path, measure):
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def constant(metric, train, test):
    """The figure of predicting the training labels' mean, or their classes' shares."""
    if metric == "log_loss":
        return figure(metric, test, np.tile(train.value_counts(True).sort_index(), (len(test), 1)))
    return figure(metric, test, np.full(len(test), train.mean()))


def trained(data, results, name, seed):
    task = TASKS[name]
    train, valid, test = (results / f"{task.data}-{split}.parquet" for split in SPLITS)
    model = results / f"{name}-{seed}.leanrec"
    options = ["--label", ",".join(task.labels), "--valid", valid, "--budget", task.budget]
    options += ["--ignore", ",".join(task.others)] * bool(task.others)
    options += ["--objective", "regression"] * (name == "ratings")
    for side in task.joins:
        options += ["--join", data / task.data / f"{side}.parquet"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command("train", train, *options, "--seed", seed, "--threads", 1, "--out", model)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    rows = pd.read_parquet(test)
    scores = leanrec.load(model).predict(rows)
    by_label = zip(task.labels.items(), scores.T if len(task.labels) > 1 else [scores], strict=True)
    figures = {label: figure(metric, rows[label], own) for (label, metric), own in by_label}
    return {"seconds": seconds, "bytes": model.stat().st_size, **figures}


def peer(data, results, python, name, label):
    name = ALONE.get((name, label), name)
    script = Path(__file__).with_name("peer_trees.py")
    path = results / f"peer-{name}-{label}.json"
    return kept(path, lambda: json.loads(run(python, script, data, name, label).out))


def lines(data, results, python, name, targets):
    task = TASKS[name]
    parts = splits(data, task.data)
    for split, rows in zip(SPLITS, parts, strict=True):
        rows.to_parquet(results / f"{task.data}-{split}.parquet", index=False)
    runs = [
        kept(results / f"{name}-{seed}.json", lambda seed=seed: trained(data, results, name, seed))
        for seed in SEEDS
    ]
    size = max(one["bytes"] for one in runs)
    targets.at_most(size, task.budget)
    peers = {label: peer(data, results, python, name, label) for label in task.labels}
    seconds = statistics.mean(one["seconds"] for one in runs)
    timing = [f"{seconds:.0f}", "", ""]
    if theirs := sum(one["default_seconds"] or 0 for one in peers.values()):
        over = "over " * any(one["broken_off"] for one in peers.values())
        share, most = targets.at_most(seconds / theirs, 0.5)
        timing[1:] = f"{over}{theirs:.0f}", share + most.removeprefix("0.50")
    for label, metric in task.labels.items():
        rivals = {key: one for key, one in peers[label].items() if isinstance(one, dict)}
        best = (min if is_loss(metric) else max)(one["figure"] for one in rivals.values())
        check = targets.at_most if is_loss(metric) else targets.at_least
        figures = [one[label] for one in runs]
        mean, wanted = check(statistics.mean(figures), WANTED.get(name, best), ".4f")
        yield (
            f"{name}: {label}, {metric}",
            f"{size:,}",
            f"{mean} ± {statistics.stdev(figures):.4f}",
            wanted,
            "; ".join(
                f"{k} {v['figure']:.4f}, {v['bytes'] / 1e6:.1f} MB" for k, v in rivals.items()
            ),
            f"{constant(metric, parts[0][label], parts[2][label]):.4f}",
            *timing,
        )
        timing = ["", "", ""]


def one_row(results, targets):
    """Microseconds for one plain row, with one label and with four, in turns."""
    row = pd.read_parquet(results / "kuairand-test.parquet")[:1].to_dict("records")
    models = [leanrec.load(results / f"{name}-0.leanrec") for name in ("clicks", "four")]
    turns = np.empty((40, len(models)))
    for turn in turns:
        for at, model in enumerate(models):
            start = time.perf_counter()
            for _ in range(200):
                model.predict(row)
            turn[at] = (time.perf_counter() - start) / 200 * 1e6
    one, four = np.median(turns, 0)
    yield f"{one:.1f}", f"{four:.1f}", *targets.at_most(four / one, 1.5)


def main(data, results, python, *names):
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    data, results, targets = Path(data), Path(results), Targets()
    results.mkdir(parents=True, exist_ok=True)
    names = names or list(TASKS)
    headings = ["Task", "Largest file", "leanrec", "Target", "Peers", "A constant", "Seconds"]
    rows = (line for name in names for line in lines(data, results, python, name, targets))
    table("Test figures", [*headings, "Default CatBoost's", "Share"], rows)
    if {"clicks", "four"} <= set(names):
        headings = ["One label", "Four labels", "Ratio", "At most"]
        table("Microseconds for one row", headings, one_row(results, targets))
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
