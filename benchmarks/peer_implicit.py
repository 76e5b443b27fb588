"""The `implicit` library and two counts, on a ranking task. It prints JSON.

    python benchmarks/peer_implicit.py FOLDER K quality|speed

Settings are chosen on events that are held out of the training file.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from threadpoolctl import threadpool_limits

USERS = 5000  # on whom settings are chosen


def matrix(events, shape):
    ones = np.ones(len(events), np.float32)
    return sp.csr_matrix((ones, (events.user_id, events.item_id)), shape).sign()


def quality(lists, wanted):
    hits = np.take_along_axis(wanted.toarray(), lists, 1) > 0
    counts, gains = wanted.getnnz(1), 1 / np.log2(np.arange(lists.shape[1]) + 2)
    ideal = gains.cumsum()[counts.clip(max=len(gains)) - 1]
    return np.stack([hits.sum(1) / counts, hits @ gains / ideal], 1)


def measured(recommend, later, shape, most=None):
    wanted = matrix(later, shape)
    users = np.random.default_rng(0).permutation(np.flatnonzero(wanted.getnnz(1)))[:most]
    blocks = np.array_split(users, len(users) // 500 + 1)
    return np.concatenate([quality(recommend(b), wanted[b]) for b in blocks]).mean(0).tolist()


def best(scores, seen, k):
    scores[seen.nonzero()] = -np.inf
    some = np.argpartition(-scores, k, 1)[:, :k]
    return np.take_along_axis(some, np.argsort(-np.take_along_axis(scores, some, 1), 1), 1)


def fitted(make):
    def fit(events, shape, k):
        seen, model = matrix(events, shape), make()
        model.fit(seen, show_progress=False)
        return lambda users: model.recommend(users, seen[users], k)[0]

    return fit


def als(factors=64, alpha=1, regularization=0.01, iterations=10):
    options = {"alpha": alpha, "iterations": iterations, "random_state": 0}
    return lambda: AlternatingLeastSquares(factors, regularization, **options)


def neighbours(kind, count, latest=None, stretch=None):
    """From a user's `latest` items, with neighbours counted within a `stretch` of events."""

    def fit(events, shape, k):
        seen = baskets = asking = matrix(events, shape)
        if latest:
            events = events.sort_values(["user_id", "position"])
            asking = matrix(events.groupby("user_id").tail(latest), shape)
        if stretch:
            groups = events.groupby(
                [events.user_id, events.groupby("user_id").cumcount() // stretch]
            )
            baskets = matrix(events.assign(user_id=groups.ngroup()), (groups.ngroups, shape[1]))
        model = kind(count)
        model.fit(baskets.astype(float), show_progress=False)
        return lambda users: best((asking[users] @ model.similarity).toarray(), seen[users], k)

    return fit


def transitions(events, shape, k):
    """How often each item came straight after the user's last one. Popularity breaks ties."""
    events = events.sort_values(["user_id", "position"])
    same = events.user_id.to_numpy()[1:] == events.user_id.to_numpy()[:-1]
    items, seen = events.item_id.to_numpy(), matrix(events, shape)
    counts = sp.csr_matrix(
        (np.ones(same.sum()), (items[:-1][same], items[1:][same])), shape[1:] * 2
    )
    lasts = events.groupby("user_id").item_id.last()
    popular = seen.getnnz(0) / (shape[0] + 1)
    return lambda users: best(counts[lasts[users]].toarray() + popular, seen[users], k)


def best_of(fits, train, test, shape, k):
    if "position" in train:
        held = train.position == train.groupby("user_id").position.transform("max")
    else:
        held = np.random.default_rng(0).random(len(train)) < 0.1
    held &= train.user_id.isin(train.user_id[~held])

    def ndcg(fit):
        return measured(fit(train[~held], shape, k), train[held], shape, USERS)[1]

    fit = max(fits, key=ndcg) if len(fits) > 1 else fits[0]
    return measured(fit(train, shape, k), test, shape)


def qualities(train, test, shape, k):
    kinds = CosineRecommender, BM25Recommender
    peers = {
        "ALS": [fitted(als(128, a, r, 6)) for a, r in ((2, 10), (15, 10), (40, 50), (100, 200))],
        "Item neighbours": [neighbours(kind, n) for kind in kinds for n in (50, 500)],
    }
    if "position" in train:
        windows = (1, None), (3, None), (1, 10), (3, 10)
        peers["Item neighbours"] += [neighbours(CosineRecommender, 200, *one) for one in windows]
        peers["Transition count"] = [transitions]
    return {name: best_of(fits, train, test, shape, k) for name, fits in peers.items()}


def speeds(train, test, shape, k):
    """Of ALS with 64 factors, 10 iterations, and the weights that did best on validation."""
    seen, model, users = matrix(train, shape), als(64, 40, 50)(), np.arange(shape[0])
    start = time.perf_counter()
    model.fit(seen, show_progress=False)
    fit, listing = time.perf_counter() - start, []
    for threads in (1, 2, 1, 2):  # of BLAS, which is quicker with one in a fit
        with threadpool_limits(threads, "blas"):
            start = time.perf_counter()
            lists = model.recommend(users, seen, k)[0]
            listing.append(time.perf_counter() - start)
    recall = measured(lambda users: lists[users], test, shape)[0]
    return {"fit": fit, "lists": min(listing), "recall": recall}


if __name__ == "__main__":
    parts = [pd.read_parquet(Path(sys.argv[1]) / f"{name}.parquet") for name in ("train", "test")]
    size = tuple(int(max(part[n].max() for part in parts)) + 1 for n in ("user_id", "item_id"))
    with threadpool_limits(1, "blas"):
        work = qualities if sys.argv[3] == "quality" else speeds
        print(json.dumps(work(*parts, size, int(sys.argv[2]))))
