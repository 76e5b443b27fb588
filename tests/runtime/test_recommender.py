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


@pytest.fixture(scope="module", params=["auto", "fm"])
def trained(events, request):
    return leanrec.train(events[events["at"] < 7], **OPTIONS, model=request.param, budget="6KB")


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
        "i4"
    }
    assert trained.recommend(1, candidates=[]) == trained.recommend([]) == []
    assert len(trained.recommend(1, k=1000)) == 72


@pytest.mark.parametrize("backbone", ["auto", "fm", "din"])
@pytest.mark.parametrize("embedding", ["table", "hash"])
def test_an_unknown_user_or_history_gets_the_popular_items(events, embedding, backbone):
    model = leanrec.train(events, **OPTIONS | {"epochs": 1}, embedding=embedding, model=backbone)
    counts = events["item"].value_counts()
    popular = items(model.recommend("stranger", k=5))
    assert counts[popular].tolist() == counts[:5].tolist()
    assert items(model.recommend(history=["new", "newer"], k=5)) == popular


@pytest.mark.parametrize(
    "options", [{}, {"model": "fm"}, {"model": "gmf"}, {"model": "fm", "embedding": "residual"}]
)
def test_vectors_for_an_index_give_the_scores(events, options):
    model = leanrec.train(events, **OPTIONS | {"epochs": 2}, **options, time="at")
    users = [3, 8, "stranger"]
    scores = model.query_vectors(users) @ model.item_vectors().T
    for user, own in zip(users, scores, strict=True):
        listed = {row["item"]: row["score"] for row in model.recommend(user, 100)}
        assert listed == pytest.approx(dict(zip(model.item_ids, own, strict=True)), abs=1e-4)
    assert np.array_equal(model.item_vectors(model.item_ids[2:4]), model.item_vectors()[2:4])


def test_similar_items_share_a_taste(trained):
    rows = trained.similar("i5", 4)
    assert list(map(taste, items(rows))) == [1] * 4 and "i5" not in items(rows)
    assert 1.01 > rows[0]["score"] >= rows[-1]["score"] > 0
    with pytest.raises(leanrec.DataError, match="no item 'nothing'"):
        trained.similar("nothing")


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
    assert result["auc"] > 0.88 > result["popular"]["auc"]
    shown = set(items(trained.recommend(range(200), 5, exclude=past)))
    assert result["coverage"] == len(shown) / 72 > result["popular"]["coverage"]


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
    with pytest.raises(leanrec.OptionError, match="no dot products"):
        model.item_vectors()
    rows = model.recommend("stranger", k=5, history=["i3", "i7", "i11"])
    assert set(map(taste, items(rows))) == {3} and not {"i3", "i7", "i11"} & set(items(rows))
    stored = events[events["user"] == 5].sort_values("at")["item"].tolist()
    row = {"user": 5, "item": "i1"}
    assert model.predict([row]) == pytest.approx(model.predict([row | {"history": stored}]))


@pytest.mark.parametrize("backbone", ["auto", "fm"])
@pytest.mark.parametrize("embedding", ["dhe:depth=2", "auto"])
def test_an_item_absent_from_training_is_scored_from_its_features(events, embedding, backbone):
    table = {"item": ITEMS, "title": ITEMS, "tags": [f"all|t{taste(item)}" for item in ITEMS]}
    options = {"items": table, "embedding": embedding, "model": backbone, "budget": "20KB"}
    model = leanrec.train(events, **OPTIONS, **options)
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
    assert cli("recommend m --events events.csv -k 2 --out lists.csv").code == 0
    written = pd.read_csv("lists.csv").to_dict("records")
    assert written == loaded.recommend(events=events, k=2) and len(written) == 400
    printed = json.loads(cli("recommend m --history i5,i9 --json").out)
    assert printed == loaded.recommend(history=["i5", "i9"]) and printed[0]["user"] is None
    assert json.loads(cli("similar m --item i5 -k 3 --json").out) == loaded.similar("i5", 3)
    assert "popular items" in cli("evaluate m events.csv --events events.csv").out
    model.save("labelled")
    for line, message in [
        ("recommend labelled --user 3", "--user and --item"),
        ("recommend m", "--user, --history or --events"),
        ("recommend m --events events.csv --out events.csv", "events.csv"),
        ("recommend m --user 3 --where kind=a", "--items"),
        ("train events.csv --user user --item item --model fm --no-users --out m", "retriever"),
        ("train events.csv --user user --item item --half-life 2 --out m", "real dates"),
        ("train events.csv --label at --repeats --out m", "--repeats is for events"),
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
