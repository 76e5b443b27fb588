"""leanrec beside Vowpal Wabbit at 16 KB, in paired five-fold cross-validation.

    python benchmarks/small_logs.py DATA

In each fold both get the same training, validation and test rows. Vowpal Wabbit runs FTRL over a
grid of rates, L1 penalties, passes and crosses, and keeps the best validation AUC among models
whose file fits. It runs in the peers' environment.
"""

import itertools
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import vowpalwabbit
from command import Targets, table
from sklearn.metrics import roc_auc_score

import leanrec

BUDGET = 16_000
GRID = list(itertools.product((0.05, 0.1, 0.3), (0.5, 1, 2, 4, 8), (1, 3), ("", "-q cc")))


def lines(rows, numeric):
    """Every value is an ID, and numbers are in logarithmic buckets."""

    def token(name, value):
        if name in numeric and value > 2:
            value = f"b{int(math.log(value) ** 2)}"
        return f"{name}={value}"

    features = rows.drop(columns="label")
    few = set(features.nunique().nsmallest(8).index)  # the columns that `-q cc` crosses
    for label, row in zip(rows["label"], features.to_dict("records"), strict=True):
        groups = [
            " ".join(token(n, v) for n, v in row.items() if (n in few) == c) for c in (True, False)
        ]
        yield f"{2 * label - 1} |c {groups[0]} |f {groups[1]}\n"


def wabbit(parts, folder):
    """The test AUC of the best model that fits."""
    every = pd.concat(parts)
    text = iter(list(lines(every, {name for name in every if name.startswith("I")})))
    for at, part in enumerate(parts):
        (folder / f"{at}.vw").write_text("".join(itertools.islice(text, len(part))))
    model, scores, results = folder / "model.vw", folder / "scores", []

    def auc(at):
        vowpalwabbit.Workspace(
            f"--quiet -t -i {model} -d {folder / f'{at}.vw'} -p {scores}"
        ).finish()
        return roc_auc_score(parts[at]["label"], np.loadtxt(scores))

    for rate, l1, epochs, cross in GRID:
        options = f"--ftrl --ftrl_alpha {rate} --l1 {l1 * epochs} --passes {epochs} {cross}"
        options += " --quiet --holdout_off --loss_function logistic --predict_only_model -b 18 -c"
        vowpalwabbit.Workspace(f"{options} -d {folder / '0.vw'} -f {model}").finish()
        if model.stat().st_size <= BUDGET:
            results.append((auc(1), auc(2)))
    return max(results)[1]


def folds(folder):
    rows = pd.concat(
        [pd.read_parquet(folder / f"{part}.parquet") for part in ("train", "valid", "test")]
    )
    lots = np.random.default_rng(0).permutation(len(rows)) % 40
    for fold in range(5):
        test, valid = lots // 8 == fold, lots // 4 == (2 * fold + 2) % 10
        parts = [rows[~test & ~valid], rows[valid], rows[test]]
        model = leanrec.train(parts[0], "label", valid=parts[1], budget=BUDGET, quiet=True)
        with tempfile.TemporaryDirectory() as scratch:
            yield model.evaluate(parts[2])["auc"], wabbit(parts, Path(scratch))


def measure(data, targets):
    for name in ("criteo20k", "avazu32k"):
        ours, theirs = np.transpose(list(folds(data / name)))
        gain, target = targets.at_least((ours - theirs).mean(), 0, "+.4f")
        error = statistics.stdev(ours - theirs) / 5**0.5
        yield name, f"{ours.mean():.4f}", f"{theirs.mean():.4f}", f"{gain} ± {error:.4f}", target


if __name__ == "__main__":
    targets, headings = Targets(), ["Data", "leanrec", "Vowpal Wabbit", "Difference", "Target"]
    table("Mean test AUC, and a standard error", headings, measure(Path(sys.argv[1]), targets))
    targets.exit()
