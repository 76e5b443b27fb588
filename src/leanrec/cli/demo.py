"""`leanrec demo`: the whole path on a generated click log, and on generated events."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.csv

import leanrec
from leanrec.budget.plan import short
from leanrec.cli import show
from leanrec.dataset.events.synthetic import shop_log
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


def _train(log: Path, options: dict[str, Any], path: Path, kept: bool) -> "leanrec.Model":
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    print(f"$ leanrec train {log.name} {flags} --out {path.name}", flush=True)
    model = leanrec.train(log, **options, out=path)
    show.trained(model.inspect(), path if kept else Path(path.name))
    return model


def _clicks(folder: Path, rows: int, budget: str, kept: bool) -> None:
    log = folder / "clicks.csv"
    new = folder / "new.csv"
    path = folder / "clicks.leanrec"
    print(f"Generating {rows:,} rows shaped like Criteo's click log.", file=sys.stderr)
    _write_log(log, rows, seed=0)
    labels, truth = _write_log(new, _NEW_ROWS, seed=1)
    print("Training. A first run also compiles the kernels, once.", file=sys.stderr)
    options: dict[str, Any] = {"label": "click", "budget": budget, "model": "deepfm", "dim": 8}
    options |= {"l2": short(150 / rows), "epochs": 6}  # one fit, and no search
    _train(log, options, path, kept)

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
        f"The true probabilities reach {metrics.auc(labels, truth):.4f}.\n"
    )


def _shop(folder: Path, rows: int, budget: str, kept: bool) -> None:
    log = folder / "events.csv"
    later = folder / "later.csv"
    path = folder / "shop.leanrec"
    print("Generating a shop's events.", file=sys.stderr)
    events = shop_log(max(rows // 50, 100), visits=11)
    is_last = pc.equal(events["step"], 10)
    pyarrow.csv.write_csv(events.filter(pc.invert(is_last)), log)
    pyarrow.csv.write_csv(events.filter(is_last), later)
    options = {"user": "user", "item": "item", "time": "step", "budget": budget, "effort": "low"}
    model = _train(log, options, path, kept)

    history = ["boots-3", "boots-4"]
    print(f"\n$ leanrec recommend shop.leanrec --history {','.join(history)} -k 5")
    show.recommendations(model.recommend(history=history, k=5))
    print("\n$ leanrec evaluate shop.leanrec later.csv --events events.csv")
    show.evaluation(model.evaluate(later, events=log))


def run_demo(rows: int, budget: str, out: Path | None) -> None:
    """Generate, train, save, load and score, in `out` or else in a temporary folder."""
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OptionError(f"{out} is in use. Give --out a new or empty folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        _clicks(folder, rows, budget, kept=bool(out))
        _shop(folder, rows, budget, kept=bool(out))
    print(f"\nThe files are in {out}." if out else "\nTo keep the files, run it with --out FOLDER.")
