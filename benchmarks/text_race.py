"""From a raw text file to a saved one-pass logistic regression, beside Vowpal Wabbit.

    python benchmarks/text_race.py FOLDER PEER_PYTHON [MILLIONS]

The generated log has 39 columns. Each tool reads its own format and is timed as a whole process.
Vowpal Wabbit gets its numbers ready in buckets. The files are kept in FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from command import Targets, auc, leanrec, run, table

from leanrec.data.generate import click_log
from leanrec.training import metrics

PLAIN = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none", delimiter="\t")
WABBIT = "import sys, vowpalwabbit; vowpalwabbit.Workspace(' '.join(sys.argv[1:])).finish()"
RIVALS = ["--ftrl --ftrl_alpha 0.05 --l2 10", "--adaptive -l 0.05"]


def as_wabbit(batch):
    words = [pc.if_else(pc.equal(batch["click"], 1), "1 |f", "-1 |f")]
    for at, cells in enumerate(batch.columns[1:]):
        if pa.types.is_integer(cells.type):
            buckets = pc.floor(pc.multiply(pc.log1p(cells), 3)).cast(pa.int64()).cast(pa.string())
            cells = pc.binary_join_element_wise(chr(97 + at), buckets.fill_null(""), "")
        words.append(cells.fill_null(f"n{at}"))
    return pa.record_batch([pc.binary_join_element_wise(*words, " ")], ["line"])


def write(stem, rows, seed):
    if not stem.with_suffix(".vw").exists():
        with (
            stem.with_suffix(".tsv").open("wb") as ours,
            stem.with_suffix(".vw").open("wb") as theirs,
        ):
            for batch, _ in click_log(rows, seed):
                pyarrow.csv.write_csv(batch, ours, PLAIN)
                pyarrow.csv.write_csv(as_wabbit(batch), theirs, PLAIN)


def measure(folder, python, rows, targets):
    write(folder / "train", rows, 0), write(folder / "test", 300_000, 1)
    labels = np.concatenate([batch["click"] for batch, _ in click_log(300_000, 1)])
    model, scores, results = folder / "model", folder / "scores", []
    for options in RIVALS:
        line = (
            f"--quiet -b 22 --loss_function logistic {options} -d {folder / 'train.vw'} -f {model}"
        )
        seconds = run(python, "-c", WABBIT, line).seconds
        run(python, "-c", WABBIT, f"--quiet -t -i {model} -d {folder / 'test.vw'} -p {scores}")
        results.append((metrics.auc(labels, np.loadtxt(scores)), seconds))
        yield f"Vowpal Wabbit {options}", f"{results[-1][0]:.4f}", "", f"{seconds:.1f}", "", ""
    options = ["--label=click", "--model=lr", "--embedding=table", "--epochs=1", "--lr=0.002"]
    options += ["--min-count=3", "--l2", 15 / rows, "--out", model]
    leanrec("train", folder / "test.tsv", *options)  # so that nothing is compiled on the clock
    seconds = leanrec("train", folder / "train.tsv", *options).seconds
    found = targets.at_least(auc(model, folder / "test.tsv"), max(results)[0], ".4f")
    yield (
        "leanrec",
        *found,
        f"{seconds:.1f}",
        *targets.at_least(min(s for _, s in results) / seconds, 1.5),
    )


if __name__ == "__main__":
    folder, targets, rows = Path(sys.argv[1]), Targets(), int([*sys.argv, 5][3]) * 10**6
    folder.mkdir(parents=True, exist_ok=True)
    headings = ["", "Test AUC", "Target", "Seconds", "Speed-up", "Target"]
    table(f"{rows:,} rows", headings, measure(folder, sys.argv[2], rows, targets))
    targets.exit()
