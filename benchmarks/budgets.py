"""Test AUC of the default `leanrec train` at several budgets, through the installed command.

    python benchmarks/budgets.py DATA_FOLDER

Exits 1 if a figure misses its target or a file passes its budget.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from study import table

TARGETS = [
    ("ml1m", None, 0.904),
    ("ml1m", 100_000, 0.902),
    ("frappe", None, 0.980),
    ("frappe", 100_000, 0.978),
]


def command(*arguments):
    leanrec = Path(sys.executable).with_name("leanrec")
    return subprocess.run(
        [leanrec, *map(str, arguments)], stdout=subprocess.PIPE, check=True
    ).stdout


def main(data, model):
    misses = []

    def rows():
        for name, budget, target in TARGETS:
            train, valid, test = (
                data / name / f"{part}.parquet" for part in ("train", "valid", "test")
            )
            limit = ["--budget", budget] if budget else []
            command("train", train, "--label", "label", "--valid", valid, "--out", model, *limit)
            size = model.stat().st_size
            auc = json.loads(command("evaluate", model, test, "--json"))["auc"]
            plain = json.loads(command("inspect", model, "--json"))["float32_bytes"]
            misses.append(auc < target or size > (budget or size))
            sizes = f"{budget:,}" if budget else "none", f"{size:,}", f"{plain:,}"
            yield name, *sizes, f"{auc:.4f}", f"{target:.3f}"

    headings = ["Data", "Budget", "File", "As float32", "Test AUC", "Target"]
    table("Sizes are in bytes", headings, rows())
    sys.exit(any(misses))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch) / "model")
