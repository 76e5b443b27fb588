"""The tasks of `outcomes.py`, which its peers share. It needs only pandas and scikit-learn."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics

SPLITS = ("train", "valid", "test")
KUAIRAND = ("is_click", "long_view", "is_like", "watch")


class Task(NamedTuple):
    """`labels` has each label's metric. `others` are outcomes too, and no features."""

    data: str
    budget: int
    labels: dict
    others: tuple = ()
    joins: tuple = ()


TASKS = {
    "clicks": Task("kuairand", 64_000, {"is_click": "auc"}, KUAIRAND[1:]),
    "joined": Task("kuairand", 128_000, {"is_click": "auc"}, KUAIRAND[1:], ("users", "videos")),
    "four": Task("kuairand", 128_000, dict(zip(KUAIRAND, ["auc"] * 3 + ["rmse"], strict=True))),
    "adult": Task("adult", 16_000, {"label": "auc"}),
    "occupation": Task("occupation", 32_000, {"occupation": "log_loss"}),
    "protein": Task("protein", 32_000, {"label": "average_precision"}),
    "ratings": Task("ratings", 64_000, {"rating": "rmse"}),
}


def splits(folder, data):
    """The training, validation and test rows."""
    if data == "ratings":
        rows = pd.read_parquet(Path(folder, "events", "ml1m_ratings.parquet"))
        lots = np.random.default_rng(0).permutation(len(rows)) % 10
        return [rows[mask] for mask in (lots < 8, lots == 8, lots == 9)]
    name = "adult" if data == "occupation" else data
    parts = [pd.read_parquet(Path(folder, name, f"{split}.parquet")) for split in SPLITS]
    if data == "occupation":
        return [rows[rows["occupation"] != "?"].drop(columns="label") for rows in parts]
    if data == "kuairand":
        return [rows.assign(watch=np.log1p(rows.pop("play_time_ms"))) for rows in parts]
    return parts


def figure(metric, labels, scores):
    """A metric by scikit-learn. Classes' scores are in the order of their names."""
    function = {
        "auc": metrics.roc_auc_score,
        "average_precision": metrics.average_precision_score,
        "log_loss": metrics.log_loss,
        "rmse": metrics.root_mean_squared_error,
    }[metric]
    return float(function(labels, scores))


def is_loss(metric):
    return metric in ("log_loss", "rmse")
