"""What the command costs before it does any work, and what a busy core does to training.

python benchmarks/overheads.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from command import LEANREC, Targets, leanrec, run, table

from leanrec.dataset.synthetic import click_log


def quickest(*line):
    return min(run(*line).seconds for _ in range(5))


def measure(folder, targets):
    rows = pa.Table.from_batches(batch for batch, _ in click_log(300_000))
    pq.write_table(rows, log := folder / "log.parquet")
    pyarrow.csv.write_csv(rows[:100], few := folder / "few.csv")
    options = ["--label=click", "--l2=3e-4", "--dim=16", "--out", model := folder / "model"]
    leanrec("train", few, *options, "--model=deepfm", "--epochs=1")
    yield "Seconds for --help", *targets.at_most(quickest(LEANREC, "--help"), 0.3)
    scoring = [run(LEANREC, "predict", model, few) for _ in range(5)]
    share = min(one.seconds for one in scoring) / quickest(sys.executable, "-c", "import torch")
    yield "Scoring 100 rows: times as long as importing PyTorch", *targets.at_most(share, 1)
    megabytes = max(one.peak_bytes for one in scoring) / 1e6
    yield "Scoring 100 rows: MB of memory", *targets.at_most(megabytes, 255, ".0f")
    said = run("env", "NUMBA_DEBUG_CACHE=1", LEANREC, "predict", model, few).out
    yield "Kernels compiled again", *targets.at_most(said.count("data saved"), 0, "d")

    for name, more in (
        ("FM", ["--model=fm", "--epochs=25"]),
        ("DeepFM", ["--model=deepfm", "--epochs=8"]),
    ):
        line = ["train", log, *options, *more, "--embedding=table"]
        alone = leanrec(*line).seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                crowded = leanrec(*line).seconds
            finally:
                busy.kill()
        yield f"{name}: times slower beside a busy core", *targets.at_most(crowded / alone, 2.5)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        table("On two cores", ["", "Measured", "At most"], measure(Path(scratch), targets))
    targets.exit()
