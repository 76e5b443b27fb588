"""From a raw text file to a saved one-pass logistic regression, beside Vowpal Wabbit.

    python benchmarks/text_race.py FOLDER PEER_PYTHON [MILLIONS]

The generated log has 39 columns, and is written once with text IDs and once with integers. Each
tool reads its own format and is timed as a whole process. Vowpal Wabbit gets its numbers ready in
buckets. They take turns, and times are medians. The files are kept in FOLDER.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from command import Targets, auc, leanrec, run, table

from leanrec.dataset.synthetic import click_log
from leanrec.features.cells import keys
from leanrec.objectives import metrics

PLAIN = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none", delimiter="\t")
WABBIT = "import sys, vowpalwabbit; vowpalwabbit.Workspace(' '.join(sys.argv[1:])).finish()"
RIVALS = ["--ftrl --ftrl_alpha 0.05 --l2 10", "--adaptive -l 0.05"]
ROUNDS = 3  # the first also fills the caches


def with_integers(batch):
    """Each ID as a number below ten million."""
    for at, name in enumerate(batch.schema.names):
        if name.startswith("C"):
            numbers = pa.array(keys(batch[at]) % 10**7, mask=batch[at].is_null().to_numpy(False))
            batch = batch.set_column(at, name, numbers)
    return batch


def as_wabbit(batch):
    """Integer IDs stay integers, which it reads quickest, with a range for each column."""
    words = [pc.if_else(pc.equal(batch["click"], 1), "1 |f", "-1 |f")]
    for at, cells in enumerate(batch.columns[1:]):
        if batch.schema.names[at + 1].startswith("C") and pa.types.is_integer(cells.type):
            cells = pc.add(cells, at * 10**7).cast(pa.string())
        elif pa.types.is_integer(cells.type):
            buckets = pc.floor(pc.multiply(pc.log1p(cells), 3)).cast(pa.int64()).cast(pa.string())
            cells = pc.binary_join_element_wise(chr(97 + at), buckets.fill_null(""), "")
        words.append(cells.fill_null(f"n{at}"))
    return pa.record_batch([pc.binary_join_element_wise(*words, " ")], ["line"])


def write(stem, rows, seed, integers):
    if not stem.with_suffix(".vw").exists():
        with (
            stem.with_suffix(".tsv").open("wb") as ours,
            stem.with_suffix(".vw").open("wb") as theirs,
        ):
            for batch, _ in click_log(rows, seed):
                batch = with_integers(batch) if integers else batch
                pyarrow.csv.write_csv(batch, ours, PLAIN)
                pyarrow.csv.write_csv(as_wabbit(batch), theirs, PLAIN)


def measure(folder, python, rows, integers, targets):
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "train", rows, 0, integers)
    write(folder / "test", 300_000, 1, integers)
    labels = np.concatenate([batch["click"] for batch, _ in click_log(300_000, 1)])
    scores, seconds = folder / "scores", {}
    options = ["--label=click", "--model=lr", "--embedding=table", "--epochs=1", "--lr=0.002"]
    options += ["--min-count=3", "--l2", 15 / rows, "--out", folder / "model"]
    for _ in range(ROUNDS):
        for at, rival in enumerate(RIVALS):
            files = f"-d {folder / 'train.vw'} -f {folder / f'model{at}'}"
            line = f"--quiet -b 22 --loss_function logistic {rival} {files}"
            seconds.setdefault(rival, []).append(run(python, "-c", WABBIT, line).seconds)
        seconds.setdefault("", []).append(leanrec("train", folder / "train.tsv", *options).seconds)
    *theirs, ours = map(statistics.median, seconds.values())
    aucs = []
    for at, rival in enumerate(RIVALS):
        files = f"-i {folder / f'model{at}'} -d {folder / 'test.vw'} -p {scores}"
        run(python, "-c", WABBIT, f"--quiet -t {files}")
        aucs.append(metrics.auc(labels, np.loadtxt(scores)))
        yield f"Vowpal Wabbit {rival}", f"{aucs[-1]:.4f}", "", f"{theirs[at]:.1f}", "", ""
    found = targets.at_least(auc(folder / "model", folder / "test.tsv"), max(aucs), ".4f")
    yield "leanrec", *found, f"{ours:.1f}", *targets.at_least(min(theirs) / ours, 2)


if __name__ == "__main__":
    folder, targets, rows = Path(sys.argv[1]), Targets(), int([*sys.argv, 5][3]) * 10**6
    headings = ["", "Test AUC", "Target", "Seconds", "Speed-up", "Target"]
    for ids in ("text", "integer"):
        lines = measure(folder / ids, sys.argv[2], rows, ids == "integer", targets)
        table(f"{rows:,} rows with {ids} IDs", headings, lines)
    targets.exit()
