"""`leanrec demo`: the whole path on a generated log."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv

import leanrec
from leanrec.budget.plan import short
from leanrec.cli import show
from leanrec.dataset.synthetic import click_log
from leanrec.errors import OptionError
from leanrec.objectives import metrics

_NEW_ROWS = 50_000


def _write_log(path: Path, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Write a generated log as CSV, and give its labels and true probabilities."""
    labels: list[np.ndarray] = []
    truths = []
    with path.open("xb") as stream:
        for batch, truth in click_log(rows, seed):
            pyarrow.csv.write_csv(
                batch, stream, pyarrow.csv.WriteOptions(include_header=not labels)
            )
            labels.append(batch["click"].to_numpy())
            truths.append(truth)
    return np.concatenate(labels), np.concatenate(truths)


def run_demo(rows: int, budget: str, out: Path | None) -> None:
    """Generate, train, save, load and score, in `out` or else in a temporary folder."""
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OptionError(f"{out} is in use. Give --out a new or empty folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        log = folder / "clicks.csv"
        new = folder / "new.csv"
        path = folder / "clicks.leanrec"
        print(f"Generating {rows:,} rows shaped like Criteo's click log.", file=sys.stderr)
        _write_log(log, rows, seed=0)
        labels, truth = _write_log(new, _NEW_ROWS, seed=1)
        print("Training. A first run also compiles the kernels, once.", file=sys.stderr)
        options: dict[str, Any] = {"label": "click", "budget": budget, "model": "deepfm", "dim": 8}
        options |= {"l2": short(150 / rows), "epochs": 6}  # one fit, and no search
        flags = " ".join(f"--{name} {value}" for name, value in options.items())
        print(f"$ leanrec train clicks.csv {flags} --out clicks.leanrec", flush=True)
        model = leanrec.train(log, **options, out=path)
        show.trained(model.inspect(), path if out else Path(path.name))

        print("\n$ leanrec predict clicks.leanrec new.csv")
        scores = leanrec.load(path).predict(new)
        firsts = zip(scores[:5], truth, labels, strict=False)
        show.table(
            ["Score", "True probability", "Click"],
            ((f"{score:.3f}", f"{true:.3f}", click) for score, true, click in firsts),
            0,
        )
        print(
            f"\nAUC on {_NEW_ROWS:,} new generated rows: {metrics.auc(labels, scores):.4f}. "
            f"The true probabilities reach {metrics.auc(labels, truth):.4f}."
        )
        print(f"The files are in {out}." if out else "To keep the files, run it with --out FOLDER.")
