"""`dhe` beside other methods, on a generated log with far more IDs than `--memory` admits.

    python benchmarks/many_ids.py FOLDER

Each method has one epoch of the same DeepFM, at the same budget. The log is kept in FOLDER.
"""

import re
import sys
from pathlib import Path

import pyarrow.parquet as pq
from command import auc, leanrec, table

from leanrec.dataset.synthetic import SIZES, click_log

ROWS = 1_500_000
OPTIONS = "--label click --memory 1GB --budget 200KB --min-count 1 --epochs 1"
RECIPE = "--model deepfm --dim 8 --hidden 32 --l2 2e-5"


def write(path, rows, seed):
    """The seven largest columns draw from a hundred times their usual IDs."""
    if not path.exists():
        sizes = [size * (100 if at < 7 else 1) for at, size in enumerate(SIZES)]
        batches = (batch for batch, _ in click_log(rows, seed, sizes))
        first = next(batches)
        with pq.ParquetWriter(path, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
    return path


def measure(folder):
    train = write(folder / "train.parquet", ROWS, 0)
    valid = write(folder / "valid.parquet", 50_000, 1)
    test = write(folder / "test.parquet", 200_000, 2)
    model = folder / "model"
    for embedding in ("dhe", "hash", "robe", "adaptive"):
        options = [*OPTIONS.split(), *RECIPE.split(), "--embedding", embedding]
        run = leanrec("train", train, "--valid", valid, *options, "--out", model)
        left_out = re.search(r"[^\n]*left out[^\n]*", run.err)
        figures = f"{auc(model, test):.4f}", f"{model.stat().st_size:,}", f"{run.cpu_seconds:.0f}"
        yield embedding, *figures, left_out[0] if left_out else ""


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    headings = ["Embedding", "Test AUC", "Bytes", "CPU seconds", "IDs"]
    table(f"{ROWS:,} rows", headings, measure(Path(sys.argv[1])))
