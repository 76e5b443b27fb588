import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

import leanrec

OPTIONS = {"user": "user", "item": "item", "dim": 8, "l2": 1e-4, "epochs": 6, "quiet": True}
ITEMS = [f"i{item}" for item in range(80)]


def taste(item):
    return int(item[1:]) % 4


@pytest.fixture(scope="module")
def events():
    """User u takes only the items of taste u mod 4, the first ones most. None takes the last 8."""
    random = np.random.default_rng(0)
    probs = np.linspace(2, 1, 18) / 27
    picks = [(user, random.choice(18, 9, replace=False, p=probs)) for user in range(200)]
    rows = [(user, f"i{4 * n + user % 4}", at) for user, ns in picks for at, n in enumerate(ns)]
    return pd.DataFrame(rows, columns=["user", "item", "at"]).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def trained(events):
    return leanrec.train(events[events["at"] < 7], **OPTIONS, budget="6KB")


def items(rows):
    return [row["item"] for row in rows]


def test_users_get_real_items_of_their_taste(trained, events):
    rows = trained.recommend([0, 1, "2"], k=5, exclude=events)
    assert trained.nbytes <= 6000 and trained.inspect()["parts"]["catalogue"] > 200
    assert [(row["user"], row["rank"]) for row in rows] == [
        (u, r) for u in (0, 1, "2") for r in range(1, 6)
    ]
    assert list(map(taste, items(rows))) == [0] * 5 + [1] * 5 + [2] * 5
    seen = set(zip(events["user"], events["item"], strict=True))
    assert not seen & {(int(row["user"]), row["item"]) for row in rows}
    probs = trained.predict(rows)
    assert [row["score"] for row in rows] == pytest.approx(np.log(probs / (1 - probs)), abs=1e-4)
    assert list(probs[:5]) == sorted(probs[:5], reverse=True)


def test_items_to_leave_out_come_in_any_collection(trained):
    best = items(trained.recommend(1, k=3))
    for kind in (list, set, np.array, pd.Series, pd.Index, pl.Series, pa.array):
        assert items(trained.recommend(1, k=1, exclude=kind(best[:2]))) == best[2:]


def test_the_names_of_files_are_not_taken_for_items(trained, tmp_path):
    best = items(trained.recommend(1, k=3))
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, item in zip(paths, best, strict=False):
        path.write_text(f"user,item\n1,{item}\n")
    assert items(trained.recommend(1, k=1, exclude=paths)) == best[2:]
    assert items(trained.recommend(1, k=1, exclude=list(map(str, paths)))) == best[2:]
    assert items(trained.recommend(1, k=1, exclude=set(map(str, paths)))) == best[:1]


def test_candidates_and_items_to_leave_out(trained):
    assert items(trained.recommend(1, candidates=["i4", "i5", "i5", "new"]))[0] == "i5"
    assert set(items(trained.recommend(1, candidates=["i4", "i5", "new"], exclude=["i5"]))) == {
        "i4",
        "new",
    }
    assert trained.recommend(1, candidates=[]) == trained.recommend([]) == []
    assert len(trained.recommend(1, k=1000)) == 72


@pytest.mark.parametrize("embedding", ["table", "hash"])
def test_an_unknown_user_gets_the_popular_items(events, embedding):
    model = leanrec.train(events, **OPTIONS | {"epochs": 1}, embedding=embedding)
    counts = events["item"].value_counts()
    assert counts[items(model.recommend("stranger", k=5))].tolist() == counts[:5].tolist()


def test_ranking_metrics_agree_with_scikit_learn(trained, events):
    past, future = events[events["at"] < 7], events[events["at"] >= 7]
    wanted = []
    for user, rows in future.groupby("user"):
        unseen = sorted(set(ITEMS[:72]) - set(past[past["user"] == user]["item"]))
        scores, hits = (
            trained.predict({"user": [user] * len(unseen), "item": unseen}),
            np.isin(unseen, rows["item"]),
        )
        wanted.append(
            [
                roc_auc_score(hits, scores),
                hits[np.argsort(-scores)[:5]].mean() * 5 / 2,
                ndcg_score([hits], [scores], k=5),
            ]
        )
    result = trained.evaluate(future, exclude=past, k=5)
    assert [result[name] for name in ("auc", "recall@5", "ndcg@5")] == pytest.approx(
        np.mean(wanted, 0), abs=0.01
    )
    assert result["auc"] > 0.88


def test_the_last_event_is_held_out_and_no_history_holds_the_future(events):
    from leanrec.options import TrainOptions
    from leanrec.pipeline.build import read

    steps = events.assign(item=events["at"] + 100 * (events["user"] % 5))
    dataset = read(steps, TrainOptions(**OPTIONS, time="at", model="din"))
    for examples, places in ((dataset.train.load(0), set(range(8))), (dataset.valid, {8})):
        keys = examples.translate(dataset.vocabulary.keys)
        positives = np.flatnonzero(keys.labels)
        assert set(keys.singles[positives, 1] % 100) == places
        for row in positives[::17]:
            item = keys.singles[row, 1]
            assert keys.lists[0].at(row).tolist() == list(range(item - item % 100, item))


def test_a_fresh_history_guides_a_new_user(events):
    model = leanrec.train(events, **OPTIONS, time="at", model="din", budget="9KB")
    rows = model.recommend("stranger", k=5, history=["i3", "i7", "i11"])
    assert set(map(taste, items(rows))) == {3} and not {"i3", "i7", "i11"} & set(items(rows))
    stored = events[events["user"] == 5].sort_values("at")["item"].tolist()
    row = {"user": 5, "item": "i1"}
    assert model.predict([row]) == pytest.approx(model.predict([row | {"history": stored}]))


@pytest.mark.parametrize("embedding", ["dhe:depth=2", "auto"])
def test_an_item_absent_from_training_is_scored_from_its_features(events, embedding):
    table = {"item": ITEMS, "title": ITEMS, "tags": [f"all|t{taste(item)}" for item in ITEMS]}
    model = leanrec.train(events, **OPTIONS, items=table, embedding=embedding, budget="20KB")
    rows = model.recommend(range(40), k=2, candidates=ITEMS[72:])
    assert model.nbytes <= 20_000
    assert np.mean([taste(row["item"]) == row["user"] % 4 for row in rows]) > 0.9


def test_the_commands(cli, events, model):
    events.to_csv("events.csv", index=False)
    assert (
        cli("train events.csv --user user --item item --time at --l2 1e-4 --epochs 4 --out m").code
        == 0
    )
    loaded = leanrec.load("m")
    printed = json.loads(cli("recommend m --user 3 --user 4 -k 3 --exclude events.csv --json").out)
    assert printed == loaded.recommend(["3", "4"], 3, exclude=events)
    assert printed[0]["item"] in cli("recommend m --user 3 --exclude events.csv").out
    assert f"{loaded.evaluate(events, k=3)['ndcg@3']:.4f}" in cli("evaluate m events.csv -k 3").out
    model.save("labelled")
    for line, message in [
        ("recommend labelled --user 3", "--user and --item"),
        ("recommend m --user 3 -k 0", "at least 1"),
        ("train events.csv --user user --out m", "both --user and --item"),
        (
            "train events.csv --user user --item item --label at --out m",
            "--label is for labelled rows",
        ),
        ("train events.csv --user user --item item --budget 900 --out m", "smallest budget"),
    ]:
        result = cli(line)
        assert result.code == 2 and message in result.err
