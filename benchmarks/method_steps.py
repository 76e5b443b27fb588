"""Time the papers' methods, each beside its reference in the same run.

    python benchmarks/method_steps.py DATA_FOLDER

Exits 1 if a ratio misses its target.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from command import Targets, table
from papers import LOCAL_MODELS
from study import labelled
from torch import nn
from training_step import dataset, start_fit, step_speed
from workload import BATCH, THREADS

from leanrec.budget.plan import plan
from leanrec.nn import DeepHashEmbedding, Method
from leanrec.ops.hardware import has_bfloat16
from leanrec.ops.threads import threads
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read
from leanrec.training.fit import Fit
from leanrec.training.loader import Loader
from leanrec.training.staged import Run
from leanrec.training.trainer import Trainer

CPU, ROUNDS = torch.device("cpu"), 5
STEPPED = ("adaptive", "bloom", "hash", "hashemb", "hybrid", "magnitude", "pep", "qr")
DEEP_ONLY = ("darts", "pq", "robe", "tt")
SHARES = {"darts": 0.25, "tt": 0.25}
"""The least share of a table's speed, where it is not a half."""


class PlainDHE(nn.Module):
    """The paper's layer in eager float32 PyTorch: 1,024 hashes, and five layers of 256."""

    def __init__(self):
        super().__init__()
        self.a, self.b = torch.randint(1, 2**31 - 1, (2, 1024))
        steps = [
            (nn.Linear(size, 256), nn.BatchNorm1d(256), nn.Mish()) for size in (1024, *[256] * 4)
        ]
        self.decoder = nn.Sequential(
            *(step for group in steps for step in group), nn.Linear(256, 32)
        )

    def forward(self, ids):
        hashes = (ids[:, None] * self.a + self.b) % (2**31 - 1) % 10**6
        return self.decoder(hashes * (2 / (10**6 - 1)) - 1)


def dhe_seconds(layer, half, steps=10):
    batches = (100_000 ** torch.rand(steps + 2, BATCH)).long()
    for step, ids in enumerate(batches):
        if step == 2:
            start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            vectors = layer(ids)
        vectors.backward(torch.ones_like(vectors))
        layer.zero_grad()
    return (time.perf_counter() - start) / steps


def pass_timer(task, options):
    """A function that times one pass of training steps."""
    options = TrainOptions.parse(**task.options, **options, batch_size=BATCH)
    data = read(task.rows, options)
    recipe, random = plan(data, options).recipe, np.random.default_rng(0)
    network, size = Fit(data, recipe, None, Run(CPU)).network, recipe.batch_size
    loader = Loader(data, network, [0], random)
    trainer = Trainer(network, data.objective, recipe.lr, 0.01)

    def seconds():
        start = time.perf_counter()
        for batch in loader.batches(size, loader.steps_per_epoch(size)):
            trainer.step(batch, 1)
        return time.perf_counter() - start

    return seconds


def comparisons(folder):
    """Each comparison's name, least speed-up, and timers for the reference and for the method."""
    plain, ours = PlainDHE(), DeepHashEmbedding(32)
    yield (
        "DHE step, beside plain PyTorch",
        8,
        lambda: dhe_seconds(plain, False),
        lambda: dhe_seconds(ours, has_bfloat16(CPU)),
    )
    data = dataset(40 * BATCH)

    def steps(model, name):
        return lambda: BATCH / step_speed(start_fit(data, model, name), 80)

    deep = "DeepFM 256-128"
    yield "PEP search step, beside a table's", 1 / 1.15, steps(deep, "table"), steps(deep, "pep")
    for model, names in ((deep, STEPPED + DEEP_ONLY), ("FM", STEPPED)):
        for name in names:
            title = f"`{name}` step of {model}, beside a table's"
            yield title, SHARES.get(name, 0.5), steps(model, "table"), steps(model, name)
    task, options = labelled(folder, "beauty", 0.4), {"model": "deepfm", "hidden": "256,128"}
    reference = pass_timer(task, options | {"embedding": "table", "dim": 16})
    for name in sorted(set(Method.registry) - {"table", "dhe", "adaptive"}):  # it trains a table
        timer = pass_timer(task, options | {"embedding": name, "dim": 1 if name == "local" else 16})
        yield f"`{name}` pass on beauty, beside a table's", SHARES.get(name, 0.5), reference, timer
    for name in ("ml1m", "frappe"):
        task = labelled(folder, name)
        reference = pass_timer(task, LOCAL_MODELS["One-hot network"])
        for model in ("LC-DNN", "LC-W&D"):
            yield (
                f"{model} pass on {name}, beside the one-hot network's",
                5,
                reference,
                pass_timer(task, LOCAL_MODELS[model]),
            )


def main():
    targets = Targets()

    def rows():
        for name, target, *timers in comparisons(Path(sys.argv[1])):
            runs = [[timer() for timer in timers] for _ in range(ROUNDS)]
            reference, ours = map(statistics.median, zip(*runs, strict=True))
            ratio = statistics.median(first / second for first, second in runs)
            yield (
                name,
                f"{reference * 1e3:,.1f}",
                f"{ours * 1e3:,.1f}",
                *targets.at_least(ratio, target),
            )

    table("Medians of five", ["", "Reference, ms", "Method, ms", "Speed-up", "Target"], rows())
    targets.exit()


if __name__ == "__main__":
    with threads(THREADS):
        main()
