"""Time leanrec's training beside TorchRec's FBGEMM embedding, taking turns in one run.

    python benchmarks/training_step.py PEER_PYTHON [--rounds N] [--models FM,...]

`step` is the trainer's loop: shuffling, assembling each batch, and the step. `epoch` is all that a
one-pass fit does, which adds setting up the table, weight averaging and validation.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from command import Targets, table
from workload import BATCH, DIM, MODELS, SIZES, THREADS, WARM_UP, generate

from leanrec.dataset.dataset import Dataset
from leanrec.dataset.shards import Shards
from leanrec.dataset.vocab.vocabulary import RARE, Vocabulary
from leanrec.features.examples import Examples
from leanrec.features.schema import Column, Schema
from leanrec.kernels.data.batches import count_ids
from leanrec.ops.hardware import has_bfloat16
from leanrec.ops.threads import threads
from leanrec.training.fit import Fit
from leanrec.training.loader import Loader
from leanrec.training.recipe import Recipe
from leanrec.training.staged import Run
from leanrec.training.trainer import Trainer

CPU = torch.device("cpu")
TARGETS = {"FM": 10, "DeepFM 256-128": 2.31, "DeepFM 400-400-400": 1.76}
STEPS = {"FM": 1000, "DeepFM 256-128": 500, "DeepFM 400-400-400": 400}


def dataset(rows):
    """The workload as `train` would have read it, with a row for each of its 3M IDs."""
    schema = Schema(columns=tuple(Column(name=f"C{field}") for field in range(len(SIZES))))
    starts = np.r_[0, np.cumsum(SIZES + 1)]
    keys = np.concatenate([np.r_[RARE, :size] for size in SIZES])

    def examples(count, seed):
        ids, labels = generate(count, seed)
        return Examples(schema.layout, ids + starts[:-1].astype(np.int32) + 1, [], labels)

    train, counts = examples(rows, 0), np.ones(len(keys))
    count_ids(train.singles.ravel(), counts)
    vocabulary = Vocabulary(keys, counts, starts, [False] * len(SIZES))
    valid = examples(BATCH, 1)
    return Dataset(schema, vocabulary, Shards.of(train), valid, rows, np.array([0.25]))


def start_fit(data, model, embedding="table", device=CPU):
    recipe = Recipe(
        model="deepfm" if MODELS[model] else "fm",
        embedding=embedding,
        dim=DIM,
        hidden=MODELS[model],
        batch_size=BATCH,
        min_count=1,
        lr=0.0005,
        l2=1e-6,
        epochs=1,
    )
    return Fit(data, recipe, None, Run(device))


def step_speed(fit, steps):
    loader = Loader(fit.dataset, fit.network, [0], np.random.default_rng(0))
    trainer = Trainer(fit.network, fit.dataset.objective, fit.recipe.lr, fit.recipe.l2 * BATCH)
    for batch in loader.batches(BATCH, WARM_UP):
        trainer.step(batch, 1)
    start = time.perf_counter()
    for batch in loader.batches(BATCH, steps):
        trainer.step(batch, 1)
    seconds = time.perf_counter() - start
    trainer.release()
    return steps * BATCH / seconds


def epoch_speed(fit):
    start = time.perf_counter()
    fit.advance()
    return fit.dataset.rows / (time.perf_counter() - start)


def product_limit(hidden):
    """Rows a second if the tower's plain matrix products, three a layer, were all the work."""
    kind = torch.bfloat16 if has_bfloat16(CPU) else torch.float32
    left, right = torch.ones(BATCH, 624, dtype=kind), torch.ones(624, 400, dtype=kind)
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        left @ right
        seconds.append(time.perf_counter() - start)
    return BATCH * 624 * 400 / min(seconds) / (3 * np.dot([len(SIZES) * DIM, *hidden[:-1]], hidden))


def measure(peer, models, rounds, targets):
    for model in models:
        steps = STEPS[model]
        data, runs = dataset(steps * BATCH), []
        for _ in range(rounds):
            print(json.dumps([model, min(steps // 5, 50)]), file=peer.stdin, flush=True)
            speeds = json.loads(peer.stdout.readline())
            speeds["step"] = step_speed(start_fit(data, model), steps // 8)
            runs.append(speeds | {"epoch": epoch_speed(start_fit(data, model))})
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        step, whole = medians.pop("step"), medians.pop("epoch")
        setting, best = max(medians.items(), key=lambda item: item[1])
        share = f"{whole / product_limit(MODELS[model]):.0%}" if MODELS[model] else ""
        speeds = f"{best / 1e3:,.0f}k ({setting})", f"{step / 1e3:,.0f}k", f"{whole / 1e3:,.0f}k"
        yield model, *speeds, *targets.at_least(whole / best, TARGETS[model]), share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of an environment that has TorchRec")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", type=lambda text: text.split(","), default=list(STEPS))
    given, targets = parser.parse_args(), Targets()
    line = [given.peer_python, Path(__file__).with_name("peer_step.py")]
    headings = [
        "Model",
        "Peer at its best",
        "Step",
        "Epoch",
        "Ratio",
        "Target",
        "Of the product limit",
    ]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        table("Rows a second", headings, measure(peer, given.models, given.rounds, targets))
    targets.exit()


if __name__ == "__main__":
    with threads(THREADS):
        main()
