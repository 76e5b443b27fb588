"""What the papers' comparisons share: the tasks, equal tuning, three seeds, and kept results."""

import functools
import json
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from leanrec import Model
from leanrec.budget.plan import short
from leanrec.options import TrainOptions
from leanrec.pipeline.build import fit_dataset, read

SEEDS = (0, 1, 2)
TEST_USERS = 2000


@dataclass
class Task:
    """Training rows, the options that say what they are, and how a model is tested."""

    rows: object
    options: dict
    test: object
    exclude: object = None


def labelled(folder, name, share=1.0):
    """A task with fixed splits. `share` of its training rows are used, drawn at random."""
    rows = pq.read_table(folder / name / "train.parquet")
    rows = rows.filter(np.random.default_rng(0).random(len(rows)) < share)
    options = {"label": "label", "valid": folder / name / "valid.parquet"}
    options |= {"history": "history:item_id"} if name == "beauty" else {}
    return Task(rows, options, folder / name / "test.parquet")


def ml1m_events(folder):
    """One random rating of each of 2,000 users is the test. `train` holds out another."""
    events = pq.read_table(
        folder / "events" / "ml1m_ratings.parquet", columns=["user_id", "movie_id"]
    )
    random = np.random.default_rng(0)
    order = random.permutation(len(events))
    firsts = order[np.unique(events["user_id"].to_numpy()[order], return_index=True)[1]]
    held = np.isin(np.arange(len(events)), random.choice(firsts, TEST_USERS, replace=False))
    rows = events.filter(~held)
    return Task(rows, {"user": "user_id", "item": "movie_id"}, events.filter(held), rows)


def beauty_cold(folder):
    """Every event of a random tenth of the items is held out. Those of 2,000 users are the test."""
    events = pq.read_table(folder / "events" / "beauty_events.parquet")
    random = np.random.default_rng(0)
    items = events["item_id"].unique().to_numpy()
    held = np.isin(events["item_id"], random.choice(items, len(items) // 10, replace=False))
    rows, test = events.filter(~held), events.filter(held)
    users = random.choice(
        np.intersect1d(test["user_id"], rows["user_id"]), TEST_USERS, replace=False
    )
    options = {"user": "user_id", "item": "item_id", "time": "position"}
    return Task(rows, options, test.filter(np.isin(test["user_id"], users)), events.filter(held))


def cold_auc(model, task):
    """How a user's held-out items rank among the other held-out items, as a mean over users."""
    items = task.exclude["item_id"].unique().to_numpy()
    users = task.test["user_id"].unique().to_numpy()
    rows = {"user_id": users.repeat(len(items)), "item_id": np.tile(items, len(users))}
    aucs = []
    for user, scores in zip(users, model.predict(rows).reshape(len(users), -1), strict=True):
        taken = np.isin(items, task.test.filter(pc.equal(task.test["user_id"], user))["item_id"])
        gaps = scores[taken, None] - scores[~taken]
        aucs.append(np.mean((gaps > 0) + (gaps == 0) / 2))
    return {"auc": float(np.mean(aucs))}


class Study:
    """Runs fits, and keeps each one's result and model in `results`, so that a study resumes."""

    def __init__(self, data, results):
        self.data, self.results = Path(data), Path(results)
        self.results.mkdir(parents=True, exist_ok=True)
        self.task = functools.cache(self._task)

    def _task(self, name):
        if name in ("ml1m-events", "beauty-cold"):
            return (ml1m_events if name == "ml1m-events" else beauty_cold)(self.data)
        name, _, share = name.partition("@")
        return labelled(self.data, name, float(share or 1))

    def path(self, task, **options):
        words = (f"{key}={value}" for key, value in sorted(options.items()))
        return self.results / f"{task},{','.join(words)}".replace(":", "_")

    def fit(self, name, prior, side=False, **options):
        """One fit, whose L2 is `prior` over the training rows. Gives its validation figures."""
        path = self.path(name, prior=prior, side=side, **options)
        record = path.with_name(path.name + ".json")
        if not record.exists():
            task, start = self.task(name), time.perf_counter()
            items = {"items": self.data / "events" / "beauty_items.parquet"} if side else {}
            settings = TrainOptions.parse(**task.options, **items, **options)
            dataset = read(task.rows, settings)
            l2 = short(prior / dataset.rows)
            used = time.process_time()
            model = Model(fit_dataset(dataset, settings.model_copy(update={"l2": l2})).data)
            used = time.process_time() - used
            model.save(path)
            result = {
                "valid": model.metrics,
                "bytes": model.nbytes,
                "parts": model.inspect()["parts"],
                "cpu_seconds": used,
            }
            record.write_text(json.dumps(result | {"seconds": time.perf_counter() - start}))
        return json.loads(record.read_text()) | {"record": record, "model": path}

    def tested(self, name, prior, **options):
        """`fit`, with the model's test figures."""
        result = self.fit(name, prior, **options)
        if "test" not in result:
            task, model = self.task(name), Model(result["model"].read_bytes())
            cold = name == "beauty-cold"
            result["test"] = (
                cold_auc(model, task) if cold else model.evaluate(task.test, exclude=task.exclude)
            )
            result["record"].write_text(json.dumps(result, default=str))
        return result

    def tune(self, name, grid, **options):
        """Those of the `grid`'s settings with the least validation loss on the first seed."""
        return min(
            grid, key=lambda one: self.fit(name, **options | one, seed=0)["valid"]["log_loss"]
        )

    def seeds(self, name, **options):
        """The tested results of the three seeds."""
        return [self.tested(name, **options, seed=seed) for seed in SEEDS]


def priors(*values):
    return [{"prior": value} for value in values]


def mean(results, metric="auc"):
    return statistics.mean(result["test"][metric] for result in results)


def cell(results, metric="auc"):
    """The mean and standard deviation of a test figure."""
    spread = statistics.stdev(result["test"][metric] for result in results)
    return f"{mean(results, metric):.4f} ± {spread:.4f}"
