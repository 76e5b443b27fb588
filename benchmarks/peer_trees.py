"""Tuned CatBoost and LightGBM on one label of a task, and matrix factorisation on the ratings.

    PEER_PYTHON benchmarks/peer_trees.py DATA TASK LABEL

It prints JSON. Each peer stops early on the validation rows, which also choose among its settings.
"""

import json
import pickle
import sys
import time
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
from outcome_tasks import TASKS, figure, is_loss, splits

MOST_SECONDS = 100  # of the processor, after which a CatBoost fit is broken off
CATBOOST = [{"depth": 4}, {"depth": 7}]
LIGHTGBM = [
    {"num_leaves": leaves, "min_child_samples": least, "cat_smooth": least, "reg_lambda": 5}
    for leaves in (8, 31)
    for least in (10, 50)
]
FACTORISATIONS = [(rank, penalty) for rank in (16, 48) for penalty in (11, 15, 20)]


def features(folder, task, parts):
    """Each split's features, joined by hand, with IDs and text as categories."""
    for name in task.joins:
        side = pd.read_parquet(Path(folder, task.data, f"{name}.parquet"))
        parts = [rows.merge(side, how="left") for rows in parts]
    rows = pd.concat(parts).drop(columns=[*task.labels, *task.others])
    for name, column in rows.items():
        if column.dtype.kind == "O" or name == "tab" or name.endswith("_id") or "onehot" in name:
            rows[name] = pd.Categorical(pd.factorize(column)[0] + 1)
    ends = np.cumsum([0, *map(len, parts)])
    return [rows.iloc[ends[at] : ends[at + 1]] for at in range(len(parts))]


def scores(model, rows):
    if not hasattr(model, "predict_proba"):
        return model.predict(rows)
    found = model.predict_proba(rows)
    return found[:, 1] if found.shape[1] == 2 else found


class Deadline:
    def __init__(self):
        self.start = time.process_time()

    def after_iteration(self, _):
        return time.process_time() - self.start < MOST_SECONDS


def trees(rows, labels, metric):
    """Each library's fitted models, and the processor seconds of a default CatBoost fit."""
    kind = "Regressor" if metric == "rmse" else "Classifier"
    categories = list(rows[0].select_dtypes("category"))
    valid = [(rows[1], labels[1])]

    def boosted(callbacks=None, **settings):
        quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        model = getattr(catboost, f"CatBoost{kind}")(**quiet, **settings)
        return model.fit(rows[0], labels[0], categories, eval_set=valid, callbacks=callbacks)

    deadline = Deadline()
    default = boosted([deadline])
    seconds = time.process_time() - deadline.start
    patient = {"learning_rate": 0.12, "early_stopping_rounds": 30, "max_ctr_complexity": 2}
    return {
        "CatBoost": [default, *(boosted([Deadline()], **patient, **one) for one in CATBOOST)],
        "LightGBM": [
            getattr(lightgbm, f"LGBM{kind}")(
                n_estimators=1500, learning_rate=0.05, n_jobs=1, verbose=-1, **one
            ).fit(
                rows[0],
                labels[0],
                eval_set=valid,
                callbacks=[lightgbm.early_stopping(30, verbose=False)],
            )
            for one in LIGHTGBM
        ],
    }, seconds


class Factorisation:
    """The mean, two biases and a dot product, by alternating least squares."""

    def __init__(self, rows, labels, rank, penalty):
        ids = self.ids(rows)
        self.mean = labels.mean()
        residuals = labels.to_numpy(np.float32) - np.float32(self.mean)
        sizes = [len(column.cat.categories) for _, column in rows.items()]
        random = np.random.default_rng(0)
        self.tables = [np.float32(random.normal(0, 0.1, (size, rank + 1))) for size in sizes]
        members = [pd.Series(own).groupby(own).indices for own in ids]
        ridge = np.diag(np.float32([penalty] * rank + [5]))
        for side in [0, 1] * 10:
            other = self.tables[1 - side]
            self.tables[side][:] = 0
            for one, picks in members[side].items():
                inputs = other[ids[1 - side][picks]]
                wanted = residuals[picks] - inputs[:, -1]
                inputs[:, -1] = 1
                self.tables[side][one] = np.linalg.solve(inputs.T @ inputs + ridge, wanted @ inputs)

    @staticmethod
    def ids(rows):
        return [column.cat.codes.to_numpy() for _, column in rows.items()]

    def predict(self, rows):
        users, items = (table[own] for table, own in zip(self.tables, self.ids(rows), strict=True))
        return self.mean + users[:, -1] + items[:, -1] + (users * items)[:, :-1].sum(1)


def main(folder, name, label):
    task = TASKS[name]
    metric = task.labels[label]
    parts = splits(folder, task.data)
    rows = features(folder, task, parts)
    labels = [part[label] for part in parts]
    if name == "ratings":
        fits = [Factorisation(rows[0], labels[0], *one) for one in FACTORISATIONS]
        models, seconds = {"Factorisation": fits}, None
    else:
        models, seconds = trees(rows, labels, metric)
    result = {"default_seconds": seconds, "broken_off": bool(seconds and seconds >= MOST_SECONDS)}
    for peer, fits in models.items():
        choose = min if is_loss(metric) else max
        best = choose(fits, key=lambda model: figure(metric, labels[1], scores(model, rows[1])))
        tested = figure(metric, labels[2], scores(best, rows[2]))
        result[peer] = {"figure": tested, "bytes": len(pickle.dumps(best))}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
