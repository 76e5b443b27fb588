"""How fast a retriever fits and ranks, beside `implicit` on gowalla and NumPy on generated items.

python benchmarks/ranking_speed.py DATA PEER_PYTHON
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from command import Targets, run, table

import leanrec
from leanrec.budget.retrieval import plans
from leanrec.dataset.events.log import read_log
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.dataset.events.split import split
from leanrec.dataset.memory import Allowance
from leanrec.ops.threads import threads
from leanrec.options import TrainOptions
from leanrec.runtime.recommending.recommender import Recommender, Request
from leanrec.runtime.recommending.retriever import Retriever
from leanrec.training.retrieval.fit import RetrieverFit
from leanrec.training.retrieval.sampler import encoder_of
from leanrec.training.staged import Run

OPTIONS = {"user": "user_id", "item": "item_id", "model": "retriever", "dim": 64}
OPTIONS |= {"no_users": True, "quiet": True}


def timed(work, turns=3):
    times = []
    for _ in range(turns):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def one_fit(log, epochs):
    """From events in memory, as ALS starts from its matrix, to the trained table and encoder."""
    options = TrainOptions.parse(**OPTIONS, embedding="table", epochs=epochs)
    dataset = SequenceDataset(log, split(log, False, 0), False).whole
    recipe = plans(dataset, options)[0].recipe

    def fit():
        with threads(None):
            done = RetrieverFit(dataset, recipe, None, Run(torch.device("cpu")), 1)
            return done.finish()

    seconds, network = timed(fit)
    retriever = Retriever(dataset.catalogue, encoder_of(network, dataset), network.tower.read, None)
    return seconds, Recommender(dataset.schema, retriever)


def beside_implicit(folder, peer, targets):
    """The fit has the fewest epochs that reach ALS's recall."""
    line = [peer, Path(__file__).with_name("peer_implicit.py"), folder, 20, "speed"]
    als = json.loads(run(*line).out)
    events, test = (pq.read_table(folder / f"{name}.parquet") for name in ("train", "test"))
    log = read_log(events, TrainOptions.parse(**OPTIONS), Allowance.of(None), lambda _: None)
    for epochs in range(1, 30):
        seconds, fitted = one_fit(log, epochs)
        recall = fitted.evaluate(test, Request(k=20, events=events))["recall@20"]
        if recall >= als["recall"]:
            break
    fit = f"{als['fit']:.2f} s"
    name = f"One fit to ALS's recall of {als['recall']:.4f} ({recall:.4f}, {epochs} epochs)"
    yield name, fit, f"{seconds:.2f} s", *targets.at_least(als["fit"] / seconds, 2)
    seconds, model = timed(lambda: leanrec.train(events, **OPTIONS, embedding="table", epochs=1))
    recall = model.evaluate(test, events=events, k=20)["recall@20"]
    name = f"All of `train` with one epoch ({recall:.4f})"
    yield name, fit, f"{seconds:.2f} s", f"{als['fit'] / seconds:.2f}", ""
    for name, work in (
        ("as Arrow", lambda: list(model.recommend_batches(events=events, k=20))),
        ("as dicts", lambda: model.recommend(events=events, k=20)),
    ):
        seconds, _ = timed(work)
        cells = f"{als['lists']:.2f} s", f"{seconds:.2f} s"
        yield f"All users' top 20, {name}", *cells, *targets.at_least(als["lists"] / seconds, 2)


def beside_numpy(targets):
    items = np.random.default_rng(0).permutation(2_000_000) % 1_000_000
    events = {"user_id": np.arange(len(items)) // 10, "item_id": items}
    model = leanrec.train(events, **OPTIONS, epochs=1, embedding="table:bits=8")
    history = items[:10].tolist()
    vectors = np.ascontiguousarray(model.item_vectors()[:, :64])
    query = model.query_vectors(history=history)[0, :64]
    ours, _ = timed(lambda: model.recommend(history=history, k=20), 101)
    plain, _ = timed(lambda: np.argpartition(vectors @ query, -20)[-20:], 101)
    cells = f"{1000 * plain:.1f} ms", f"{1000 * ours:.1f} ms"
    yield "One query over a million items", *cells, *targets.at_least(plain / ours, 3)


if __name__ == "__main__":
    targets = Targets()
    rows = (
        *beside_implicit(Path(sys.argv[1]) / "gowalla", sys.argv[2], targets),
        *beside_numpy(targets),
    )
    table("64 dimensions", ["", "Peer", "leanrec", "Speed-up", "Target"], rows)
    targets.exit()
