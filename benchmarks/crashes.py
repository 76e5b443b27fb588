"""Kill a run at 20 random moments, resume it, and compare its file with an unbroken run's.

python benchmarks/crashes.py
"""

import random
import subprocess
import sys
import tempfile
import time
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
    kills, moments = 0, random.Random(0)
    while kills < KILLS:
        with subprocess.Popen(
            [LEANREC, *line], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as run:
            time.sleep(start_up + moments.uniform(0, 2 + 2 * unbroken.seconds / KILLS))
            if run.poll() is not None:
                break
            run.kill()
            kills += 1
    last = leanrec(*line)
    same = (folder / "whole").read_bytes() == (folder / "broken").read_bytes()
    print(f"Unbroken: {unbroken.seconds:.0f} s. After {kills} kills: {last.seconds:.0f} s more.")
    print("The files are the same." if same else "The files differ.")
    sys.exit(not same or kills < KILLS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
