"""Time leanrec's training step beside TorchRec's FBGEMM embedding, taking turns in one run.

    python benchmarks/training_step.py PEER_PYTHON

`step` is the trainer's loop: shuffling, assembling each batch, and the step. `pass` is all that a
one-pass fit does, which adds the vocabulary look-up, weight averaging and validation.
Exits 1 if a ratio misses its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from workload import BATCH, DIM, MODELS, SIZES, THREADS, WARM_UP, generate

from leanrec.data.corpus import Corpus
from leanrec.data.dictionary import Dictionary
from leanrec.data.examples import Examples
from leanrec.data.schema import Column, Schema
from leanrec.kernels.tensors import threads
from leanrec.training.feed import Feed
from leanrec.training.fit import Fit
from leanrec.training.recipe import Recipe
from leanrec.training.trainer import Trainer

TARGETS = {"FM": 3, "DeepFM 256-128": 1.2}
STEPS = {"FM": 500, "DeepFM 256-128": 60, "DeepFM 400-400-400": 20}


def corpus(rows):
    """The workload as `train` would have read it, with a row for each of its 3M IDs."""
    schema = Schema(columns=tuple(Column(name=f"C{field}") for field in range(len(SIZES))))
    starts = np.r_[0, np.cumsum(SIZES)]
    keys = np.concatenate([np.arange(size) for size in SIZES])

    def examples(count, seed):
        ids, labels = generate(count, seed)
        return Examples(schema.layout, ids + starts[:-1].astype(np.int32), [], labels)

    train = examples(rows, 0)
    dictionary = Dictionary(keys, train.count(len(keys)) + 1, starts, [False] * len(SIZES))
    return Corpus(schema, dictionary, train, examples(BATCH, 1))


def start_fit(data, model, embedding="table"):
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
    return Fit(data, recipe, None, torch.device("cpu"), seed=0)


def step_speed(fit, steps):
    feed = Feed(fit.corpus, fit.network, None, np.random.default_rng(0))
    trainer = Trainer(fit.network, fit.recipe.lr, fit.recipe.l2 * BATCH)
    for batch in feed.batches(BATCH, WARM_UP):
        trainer.step(batch, 1)
    start = time.perf_counter()
    for batch in feed.batches(BATCH, steps):
        trainer.step(batch, 1)
    seconds = time.perf_counter() - start
    trainer.release()
    return steps * BATCH / seconds


def pass_speed(fit):
    start = time.perf_counter()
    fit.advance()
    return len(fit.corpus.train) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="the Python of an environment that has TorchRec")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    command = [arguments.peer_python, Path(__file__).with_name("peer_step.py")]
    met = True
    print("| Model | Peer at its best | leanrec step | Ratio | Target | leanrec pass | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        for model, steps in STEPS.items():
            data, runs = corpus(steps * BATCH), []
            for _ in range(arguments.rounds):
                print(json.dumps([model, min(steps // 2, 50)]), file=peer.stdin, flush=True)
                speeds = json.loads(peer.stdout.readline())
                speeds["step"] = step_speed(start_fit(data, model), steps)
                runs.append(speeds | {"pass": pass_speed(start_fit(data, model))})
            medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            step, whole = medians.pop("step"), medians.pop("pass")
            setting, best = max(medians.items(), key=lambda item: item[1])
            met &= step / best >= TARGETS.get(model, 0)
            print(
                f"| {model} | {best / 1e3:,.0f}k ({setting}) | {step / 1e3:,.0f}k "
                f"| {step / best:.2f} | {TARGETS.get(model, '')} | {whole / 1e3:,.0f}k "
                f"| {whole / best:.2f} |",
                flush=True,
            )
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    with threads(THREADS):
        main()
