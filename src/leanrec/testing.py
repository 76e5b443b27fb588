"""Checks that every embedding method must pass. Run them on a method of your own too."""

import numpy as np
import pyarrow as pa
import torch

from leanrec.backbones import Network
from leanrec.budget.plan import plan
from leanrec.dataset.dataset import Dataset
from leanrec.errors import BudgetError
from leanrec.model import Model
from leanrec.nn import Embedder
from leanrec.nn.checks import check_embedding, require
from leanrec.nn.method import parse_method
from leanrec.nn.mixed import parts
from leanrec.objectives import Binary, metrics
from leanrec.options import TrainOptions
from leanrec.pipeline.build import fit_dataset, read
from leanrec.storage import section
from leanrec.training.fit import Fit
from leanrec.training.staged import Run

__all__ = ["check_embedding", "check_method", "planted_log"]


def planted_log(rows: int, seed: int) -> pa.Table:
    """A generated log in which `label` depends on each column, and on user and item together."""
    random = np.random.default_rng(seed)
    world = np.random.default_rng(0).normal(size=(5, 60))
    users, items = random.integers(60, size=(2, rows))
    history = random.integers(60, size=(rows, 3))
    lengths = random.integers(4, size=rows)
    price = random.lognormal(size=rows)
    logit = 1.5 * (world[0, users] + world[1, items]) + 2 * world[2, users] * world[3, items]
    logit += np.log(price) + world[4, history[:, 0]] * (lengths == 1)
    return pa.table(
        {
            "label": random.random(rows) < Binary().predict(logit),
            "user": [f"u{user}" for user in users],
            "item": items,
            "price": price,
            "history": [row[:length] for row, length in zip(history, lengths, strict=True)],
        }
    )


def _fit(dataset: Dataset, options: TrainOptions) -> Network:
    found = plan(dataset, options)
    network = Fit(dataset, found.recipe, found.budgets, Run(torch.device("cpu"))).finish()
    size = len(section.encode(parts(network.embedder)[0].state()))
    require(size <= sum(found.budgets or ()), "it took more bytes than it was given")
    return network.eval()


def check_method(embedding: str, model: str | None = None, budget: int = 12_000) -> None:
    """Train `--embedding embedding` on a planted pattern. Raises AssertionError on a fault.

    The method must learn the pattern, take no more bytes than it claims at its smallest budget and
    at `budget`, score the same after saving, and give a finite score to any row.
    """
    dim = parse_method(embedding).dim or 8
    model = model or parse_method(embedding).models[0]
    settings = {"label": "label", "embedding": embedding, "model": model, "history": "history:item"}
    options = TrainOptions.parse(**settings, dim=dim, hidden=[16], l2=3e-4, epochs=6, budget=budget)
    test = planted_log(2000, seed=2)
    dataset = read(planted_log(12_000, seed=1), options.model_copy(update={"valid": test}))
    valid = dataset.valid.translate(dataset.vocabulary.keys)

    network = _fit(dataset, options)
    before = network.raw(valid)
    stored = section.encode(parts(network.embedder)[0].state())
    network.embedder = Embedder.from_state(section.decode(memoryview(stored)))
    change = np.abs(Binary().predict(network.raw(valid)) - Binary().predict(before))
    require(change.mean() < 0.02, "saving changed its scores")
    require(
        section.encode(parts(network.embedder)[0].state()) == stored, "it does not reload as saved"
    )

    trained = Model(fit_dataset(dataset, options).data)
    require(trained.nbytes <= budget, "the file is over its budget")
    scores = trained.predict(test)
    require((metrics.auc(valid.labels, scores) or 0) > 0.75, "it did not learn a planted pattern")
    alone = trained.predict(test.slice(7, 1))
    require(np.allclose(alone, scores[7], atol=1e-5), "a score depends on the rest of its batch")
    odd = [
        {"user": "new", "item": 2**63 - 1, "price": 1e300, "history": [-(2**63) + 2, None]},
        {"user": None, "item": None, "price": None, "history": []},
    ]
    require(np.isfinite(trained.predict(odd)).all(), "unseen or missing IDs have no score")

    try:
        plan(dataset, options.model_copy(update={"budget": 1}))
    except BudgetError as refusal:
        least = options.model_copy(update={"budget": refusal.smallest})
    else:
        raise AssertionError("it accepted a budget of one byte")
    _fit(dataset, least)
