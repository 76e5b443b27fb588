"""`train` on generated logs of 3,000 rows, as their columns grow tenfold.

    python benchmarks/wide_logs.py FOLDER [COLUMNS ...]

The logs are written to FOLDER as CSV. Times are the whole command's CPU seconds, on one thread.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from command import Targets, auc, leanrec, table

ROWS = 3000
TELLING = 10
RUNS = {"Default": "", "One fit of every column": "--model deepfm --l2 0.1 --epochs 30"}


def wide_log(columns, rows=ROWS, seed=0):
    """Numbers and text IDs in turn. The first ten columns tell the label, and the rest nothing."""
    random = np.random.default_rng(seed)
    cells = {}
    logit = np.zeros(rows)
    chances = random.random(rows)
    for at in range(columns - 1):  # the label is one
        if at % 2:
            ids = random.integers((3, 10, 50)[at % 3], size=rows)
            effect = np.sin(ids * (at + 0.5))
            cells[f"c{at}"] = [f"v{one}" for one in ids]
        else:
            effect = random.normal(size=rows)
            cells[f"c{at}"] = effect.round(3)
        if at < TELLING:
            logit += 0.7 * effect
    return pa.table({"label": (chances < 1 / (1 + np.exp(-logit))).astype(np.int8), **cells})


def measure(folder, sizes, options, targets):
    model = folder / "model"
    first = None
    for columns in sizes:
        log, test = (folder / f"{name}-{columns}.csv" for name in ("wide", "test"))
        pyarrow.csv.write_csv(wide_log(columns), log)
        pyarrow.csv.write_csv(wide_log(columns, seed=1), test)
        line = "train", log, "--label=label", "--threads=1", *options.split(), "--out", model
        if first is None:
            leanrec(*line)  # any kernels that are not cached compile
        seconds = leanrec(*line).cpu_seconds
        first = first or seconds
        yield (
            f"{columns:,}",
            f"{seconds:.1f}",
            *targets.at_most(seconds / first, columns / sizes[0], ".1f"),
            f"{auc(model, test):.4f}",
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    targets = Targets()
    headings = ["Columns", "CPU seconds", "To the first", "At most", "Test AUC"]
    sizes = list(map(int, sys.argv[2:])) or [200, 2000]
    for title, options in RUNS.items():
        table(f"{title} {options}", headings, measure(folder, sizes, options, targets))
    targets.exit()
