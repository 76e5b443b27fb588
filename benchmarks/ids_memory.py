"""How many IDs train at `--dim 16` within `--memory`, on a generated log of text IDs.

    python benchmarks/ids_memory.py FOLDER [GB] [RUN ...]

The log has 7 million IDs for each GB past the first, and the default is 2 GB. It is written to
FOLDER as Parquet, unless it is there already. A RUN is a key of `RUNS`, and the default is all.
"""

import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from command import Targets, leanrec, table

IDS_PER_GB = 7_000_000
FILE_ROWS = 250_000
COLUMNS = 14
RARE_IDS = 62_500  # in each column of each file
REPEATS = 3
LONE_IDS = 20_000
POPULAR_IDS = 1000
MARGIN = 0.95

ONE_FIT = "--model deepfm --l2 2e-5"
RUNS = {
    "table": f"--embedding table {ONE_FIT}",
    "table-budget": f"--embedding table --budget 200MB {ONE_FIT}",
    "auto": "--budget 20MB",
    "one-fit": f"--budget 200MB {ONE_FIT}",
    "checkpoint": f"--budget 200MB {ONE_FIT} --checkpoint",
}


def one_file(part):
    """Rare IDs that no other file has, IDs that occur once, popular ones, and two counts."""
    random = np.random.default_rng(part)
    own = POPULAR_IDS + part * (RARE_IDS + LONE_IDS) + np.arange(RARE_IDS + LONE_IDS)
    rare = np.r_[np.repeat(own[:RARE_IDS], REPEATS), own[RARE_IDS:]]
    columns = {}
    logit = np.full(FILE_ROWS, -1.0)
    for column in range(COLUMNS):
        popular = (POPULAR_IDS ** random.random(FILE_ROWS - len(rare))).astype(np.int64)
        ids = random.permutation(np.r_[rare, popular])
        logit += 0.5 * np.sin(ids * (column + 1.5))
        digits = (ids * 0x2545F4914F6CDD1D).astype(">i8").tobytes().hex().encode()
        columns[f"id{column}"] = pa.array(np.frombuffer(digits, "S16")).cast(pa.string())
    for column in range(2):
        counts = np.exp(random.normal(2, 1.5, FILE_ROWS)).astype(np.int64)
        logit += 0.3 * np.sin(np.log1p(counts))
        columns[f"count{column}"] = counts
    labels = random.random(FILE_ROWS) < 1 / (1 + np.exp(-logit))
    return pa.table({"label": labels.astype(np.int8), **columns})


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(files):
        if not (path := folder / f"{part:04}.parquet").exists():
            pq.write_table(one_file(part), path, use_dictionary=False)


def measure(folder, gigabytes, names, targets):
    log = folder / f"ids-{gigabytes}"
    files = (gigabytes - 1) * IDS_PER_GB // (COLUMNS * RARE_IDS)
    with ProcessPoolExecutor(1) as writer:  # a child's peak starts from its parent's
        writer.submit(write, log, files).result()
    model = folder / "model"
    for name in names:
        options = f"--label label --memory {gigabytes}GB --dim 16 --epochs 1 {RUNS[name]}".split()
        with tempfile.TemporaryDirectory(dir=folder) as state:
            options += [state] if name == "checkpoint" else []
            run = leanrec("train", log, *options, "--out", model)
        trained = int(re.search(r"Training ([\d,]+) IDs", run.err)[1].replace(",", ""))
        yield (
            f"`{RUNS[name]}`",
            *targets.at_least(trained / (gigabytes - 1) / 1e6, IDS_PER_GB / 1e6),
            *targets.at_most(run.peak_bytes / 1e9, MARGIN * gigabytes),
            f"{run.cpu_seconds:.0f}",
            f"{model.stat().st_size / 1e6:.1f}",
        )


if __name__ == "__main__":
    words = sys.argv[2:]
    gigabytes = next((int(word) for word in words if word.isdecimal()), 2)
    names = [word for word in words if not word.isdecimal()] or list(RUNS)
    targets = Targets()
    headings = ["Options", "Million IDs a GB", "At least", "Peak GB", "At most"]
    headings += ["CPU seconds", "File MB"]
    table("The whole command", headings, measure(Path(sys.argv[1]), gigabytes, names, targets))
    targets.exit()
