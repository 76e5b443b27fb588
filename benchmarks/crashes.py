"""Kill a run at 20 random moments, resume it, and compare its file with an unbroken run's.

python benchmarks/crashes.py
"""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from command import LEANREC, leanrec

from leanrec.testing import planted_log

KILLS = 20


def main(folder):
    pq.write_table(planted_log(300_000, 0), folder / "log.parquet")
    line = [
        "train",
        folder / "log.parquet",
        "--label=label",
        "--budget=8KB",
        "--batch-size=256",
        "--out",
    ]
    leanrec("demo", "--rows=1000")  # so that nothing is compiled on the clock
    unbroken = leanrec(*line, folder / "whole")
    start_up = leanrec("inspect", folder / "whole").seconds
    line += [folder / "broken", "--checkpoint", folder / "state"]
    kills, moments, same = 0, random.Random(0), []
    while kills < KILLS:  # if a run finishes first, another is started
        shutil.rmtree(folder / "state", ignore_errors=True)
        while True:
            wait = start_up + moments.uniform(0, 2 + 2 * unbroken.seconds / KILLS)
            try:
                subprocess.run([LEANREC, *line], capture_output=True, timeout=wait, check=True)
                break
            except subprocess.TimeoutExpired:
                kills += 1
        same.append((folder / "whole").read_bytes() == (folder / "broken").read_bytes())
    print(f"{kills} kills in {len(same)} runs, of which {sum(same)} gave the unbroken run's file.")
    sys.exit(not all(same))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
