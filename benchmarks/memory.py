"""Peak memory and time of one pass under `--memory 2GB`, on generated logs of ever-new IDs.

    python benchmarks/memory.py FOLDER [MILLIONS ...]

The logs are written to FOLDER as Parquet, unless they are there already.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from command import Targets, leanrec, table

from leanrec.dataset.synthetic import SIZES, click_log

ENDLESS = (10**12, 10**10, *SIZES[2:])
"""Two columns draw from so many IDs that about two in five of their cells are new."""


def write(folder, millions):
    """A list of files of a million rows each."""
    paths = [folder / f"{part:03}.parquet" for part in range(millions)]
    for part, path in enumerate(paths):
        if not path.exists():
            batches = [batch for batch, _ in click_log(10**6, part, ENDLESS)]
            pq.write_table(pa.Table.from_batches(batches), path, use_dictionary=False)
    return paths


def measure(folder, sizes, targets):
    options = (
        "--label click --memory 2GB --budget 1MB --model deepfm --dim 8 --hidden 32 --epochs 1"
    )
    first = None
    for millions in sizes:
        given = [*options.split(), "--l2", 40 / millions / 1e6, "--out", folder / "model"]
        with ProcessPoolExecutor(1) as writer:  # a child's peak starts from its parent's
            paths = writer.submit(write, folder, millions).result()
        run = leanrec("train", *paths, *given)
        first = first or run.seconds / millions
        yield (
            f"{millions}M",
            *targets.at_most(run.peak_bytes / 1e9, 2),
            f"{run.seconds:.0f}",
            *targets.at_most(run.seconds / millions / first, 1.2),
        )


if __name__ == "__main__":
    folder, targets = Path(sys.argv[1]), Targets()
    folder.mkdir(parents=True, exist_ok=True)
    headings = ["Rows", "Peak GB", "At most", "Seconds", "Time per row, to the first", "At most"]
    table(
        "The whole command",
        headings,
        measure(folder, list(map(int, sys.argv[2:])) or [5, 50], targets),
    )
    targets.exit()
