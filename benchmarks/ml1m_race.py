"""From raw ml1m to a saved model, beside torch-rechub on the same cores.

    python benchmarks/ml1m_race.py DATA PEER_PYTHON

The peer's time leaves out its imports. leanrec's search is timed as the whole command, and its
one fit in-process, without imports as well.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from command import Targets, auc, run, table, train

import leanrec

FIXED = {
    "model": "deepfm",
    "embedding": "table",
    "dim": 16,
    "hidden": "32",
    "l2": 1.5e-5,
    "epochs": 4,
}


def measure(folder, python, model, targets):
    peer = json.loads(run(python, Path(__file__).with_name("peer_rechub.py"), folder, model).out)
    yield "torch-rechub, one fit", f"{peer['auc']:.4f}", "", f"{peer['seconds']:.1f}", "", ""
    packed = targets.at_least(peer["compressed_auc"], peer["auc"] - 0.002, ".4f")
    yield (
        f"Its tables, {peer['ratio']:.1f} times smaller",
        *packed,
        f"{peer['compress_seconds']:.1f}",
        "",
        "",
    )

    seconds = train(folder, model, "--budget=40KB").seconds
    found = targets.at_least(auc(model, folder / "test.parquet"), 0.904, ".4f")
    yield (
        "leanrec, the search at 40 KB",
        *found,
        f"{seconds:.1f}",
        *targets.at_least(peer["seconds"] / seconds, 0.5),
    )

    leanrec.train(folder / "valid.parquet", "label", **FIXED, quiet=True)
    start = time.perf_counter()
    leanrec.train(
        folder / "train.parquet",
        "label",
        valid=folder / "valid.parquet",
        out=model,
        **FIXED,
        quiet=True,
    )
    seconds = time.perf_counter() - start
    found = targets.at_least(auc(model, folder / "test.parquet"), 0.904, ".4f")
    yield (
        "leanrec, one fit",
        *found,
        f"{seconds:.1f}",
        *targets.at_least(peer["seconds"] / seconds, 10),
    )


if __name__ == "__main__":
    targets, headings = Targets(), ["", "Test AUC", "Target", "Seconds", "Speed-up", "Target"]
    with tempfile.TemporaryDirectory() as scratch:
        table(
            "ml1m",
            headings,
            measure(Path(sys.argv[1], "ml1m"), sys.argv[2], Path(scratch, "model"), targets),
        )
    targets.exit()
