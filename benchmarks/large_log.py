"""700 KB of `auto` beside the best plain 16-d DeepFM, on a large log with fixed splits.

    python benchmarks/large_log.py FOLDER RESULTS

FOLDER holds train/, valid.parquet and test.parquet. The DeepFM is a float32 table, and the best of
GRID on validation loss. Models that are already in RESULTS are not trained again.
"""

import sys
from pathlib import Path

from command import Targets, auc, table, train

import leanrec

GRID = [
    "--hidden 64,32 --l2 8e-6 --lr 0.0025 --min-count 10",
    "--hidden 32,16 --l2 1.1e-5 --lr 0.0015 --min-count 20",
]


def trained(folder, path, *options):
    if not path.exists():
        train(folder, path, *options)
    return path


if __name__ == "__main__":
    (folder, results), targets = map(Path, sys.argv[1:]), Targets()
    results.mkdir(parents=True, exist_ok=True)
    fixed = ["--embedding=table", "--model=deepfm", "--dim=16"]
    rivals = [
        trained(folder, results / f"plain{at}", *fixed, *one.split()) for at, one in enumerate(GRID)
    ]
    plain = min(rivals, key=lambda path: leanrec.load(path).metrics["log_loss"])
    small = trained(folder, results / "auto", "--budget=700KB")
    theirs, ours = (auc(path, folder / "test.parquet") for path in (plain, small))
    rows = [
        (f"DeepFM, {GRID[rivals.index(plain)]}", f"{plain.stat().st_size:,}", f"{theirs:.4f}", ""),
        ("auto", f"{small.stat().st_size:,}", *targets.at_least(ours, theirs - 0.001, ".4f")),
    ]
    table("Test AUC", ["Model", "Bytes", "AUC", "Target"], rows)
    targets.exit()
