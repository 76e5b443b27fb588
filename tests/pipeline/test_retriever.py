"""The default model of events, on logs with planted patterns."""

import base64
import json
import subprocess
import sys
import zlib

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest

import leanrec
from leanrec.dataset.events.synthetic import AISLES, START, news_log, shop_log
from leanrec.features import cells
from leanrec.kernels.ids.hashing import PADDING

EVENTS = {"user": "user", "item": "item", "quiet": True}
ONE_FIT = EVENTS | {"model": "retriever", "dim": 24, "epochs": 8}
ORDERED = ONE_FIT | {"time": "step"}


def items(rows):
    return [row["item"] for row in rows]


def keys_of(ids):
    return cells.keys(pa.array(ids))


def aisle(item):
    return item.partition("-")[0]


@pytest.fixture(scope="module")
def shop():
    log = shop_log(3000, 11).to_pandas()
    return log[log["step"] < 10].sample(frac=1, random_state=0), log[log["step"] == 10]


@pytest.fixture(scope="module")
def stock():
    names = [f"{one}-{place}" for one in AISLES for place in range(60)]
    columns = {"aisle": list(map(aisle, names)), "price": np.arange(1200) % 50 + 0.5}
    brands = ["solo" if name == "hats-7" else f"b{at % 7}|all" for at, name in enumerate(names)]
    return pd.DataFrame({"item": names, **columns, "brands": brands})


@pytest.fixture(scope="module")
def ordered(shop, stock):
    return leanrec.train(shop[0], **ORDERED, hidden=16, items=stock, budget="70KB")


@pytest.fixture(scope="module")
def unordered(shop):
    return leanrec.train(shop[0], **ONE_FIT, no_users=True)


def test_order_is_learned_where_there_is_one(ordered, unordered, shop):
    earlier, later = shop
    with_order, without = (one.evaluate(later, events=earlier) for one in (ordered, unordered))
    assert with_order["recall@10"] > 0.4 and with_order["popular"]["recall@10"] < 0.05
    assert 0.15 < without["recall@10"] < with_order["recall@10"] - 0.05
    assert ordered.nbytes <= 70_000 and ordered.inspect()["training_rows"] == len(earlier)
    history = ["teas-20", "boots-30"]
    assert set(map(aisle, items(ordered.recommend(history=history, k=3)))) == {"boots"}
    assert set(map(aisle, items(ordered.recommend(history=history[::-1], k=3)))) == {"teas"}
    assert unordered.recommend(history=history) == unordered.recommend(history=history[::-1] * 2)


def test_one_epoch_of_sets_keeps_what_the_first_vectors_know(unordered, shop):
    earlier, later = shop
    hasty = leanrec.train(earlier, **ONE_FIT | {"epochs": 1}, no_users=True)
    short, whole = (one.evaluate(later, events=earlier)["recall@10"] for one in (hasty, unordered))
    assert short > 0.7 * whole


def test_a_list_is_the_same_alone_and_among_all_the_users(ordered, shop):
    everyone = pd.DataFrame(ordered.recommend(events=shop[0], k=4))
    assert len(everyone) == 4 * 3000 and everyone.merge(shop[0]).empty
    for user in ("u5", "u2999"):
        history = shop[0][shop[0]["user"] == user].sort_values("step")["item"]
        wanted = everyone[everyone["user"] == user].to_dict("records")
        assert ordered.recommend(user, 4, history=history) == wanted
        assert ordered.recommend(user, 4, events=pd.concat([shop[0]] * 2)) == wanted


def test_stored_queries_serve_users_who_bring_no_history(ordered, shop):
    earlier, later = shop
    stored = ordered.evaluate(later, exclude=earlier)
    assert stored["unknown_users"] == 0
    assert stored["recall@10"] > 0.9 * ordered.evaluate(later, events=earlier)["recall@10"]
    assert sum(ordered.inspect()["parts"].values()) == ordered.nbytes


def test_no_users_holds_nothing_about_anyone(unordered, shop):
    renamed = shop[0].assign(user=shop[0]["user"] + "-secret")
    assert leanrec.train(renamed, **ONE_FIT, no_users=True)._data == unordered._data
    for ask in (
        lambda m: m.recommend("u1"),
        lambda m: m.evaluate(shop[1]),
        lambda m: m.predict(shop[1]),
    ):
        with pytest.raises(leanrec.LeanRecError, match="--no-users"):
            ask(unordered)


@pytest.mark.parametrize("numbered", [False, True])
def test_stray_spaces_make_no_new_user_or_item(shop, numbered):
    clean = shop[0][:4000].copy()
    for name in ("user", "item") if numbered else ():
        clean[name] = pd.factorize(clean[name])[0].astype(str)
    spaces = np.where(np.arange(4000) % 9, "", " ")
    loose = clean.assign(user=clean["user"] + spaces, item=spaces + clean["item"])
    model = leanrec.train(clean, **ORDERED | {"epochs": 1})
    assert leanrec.train(loose, **ORDERED | {"epochs": 1})._data == model._data
    assert model.recommend(events=loose, k=1) == model.recommend(events=clean, k=1)


def test_filters(ordered, stock):
    def allowed(where):
        return set(items(ordered.recommend("u1", 2000, where=where)))

    assert allowed({"Aisle": "hats"}) == set(stock[stock["aisle"] == "hats"]["item"])
    assert allowed(["aisle=hats", "aisle=pens", "price=2.05e1"]) == {"hats-20", "pens-40"}
    assert allowed("brands=solo") == {"hats-7"} and allowed({"aisle": "nothing"}) == set()
    assert len(allowed({"brands": "all"})) == 1199
    assert set(map(aisle, items(ordered.similar("hats-1", where="aisle=pens")))) == {"pens"}
    with pytest.raises(leanrec.OptionError, match="cannot filter by 'colour'"):
        allowed({"colour": "red"})


def test_repeats_bring_a_users_own_items_back():
    random = np.random.default_rng(0)
    staples = random.integers(200, size=(600, 3))
    baskets = np.take_along_axis(staples, random.integers(3, size=(600, 12)), 1)
    events = {"user": np.arange(7200) // 12, "item": baskets.ravel(), "step": range(7200)}
    history = [5, 80, 5, 131, 80, 131]
    again = leanrec.train(events, **ORDERED, repeats=True)
    assert set(items(again.recommend(history=history, k=3))) == set(history)
    assert not set(items(leanrec.train(events, **ORDERED).recommend(history=history))) & {*history}


@pytest.mark.parametrize("bought", ["left", "right"])
def test_heavier_events_count_for_more(bought):
    seconds = ["left", "right"] * 300
    rows = [
        (u, item, at)
        for u, second in enumerate(seconds)
        for at, item in enumerate(["door", second])
    ]
    events = pd.DataFrame(rows, columns=["user", "item", "step"])
    events["worth"] = np.where(events["item"] == bought, 5, 1)
    first, second = leanrec.train(events, **ORDERED, weight="worth").recommend(history=["door"])
    assert first["item"] == bought and first["score"] > second["score"] + 0.1


@pytest.mark.parametrize(
    "embedding",
    [
        "table",
        "residual",
        "dhe:depth=2",
        "pep",
        "magnitude",
        "hash",
        "bloom",
        "hashemb",
        "hybrid",
        "qr",
        "darts",
        "pq",
        "robe",
        "tt",
    ],
)
def test_every_method_can_be_the_item_table(shop, stock, embedding):
    options = ORDERED | {"dim": 12, "epochs": 4, "items": stock if "dhe" in embedding else None}
    model = leanrec.train(shop[0], **options, embedding=embedding, no_users=True, budget="25KB")
    assert model.nbytes <= 25_000
    assert model.evaluate(shop[1], events=shop[0])["recall@10"] > 0.1


def test_the_search_and_its_config(shop, tmp_path):
    events = shop[0][shop[0]["user"].str.len() < 5]
    found = leanrec.train(events, **EVENTS, time="step", budget="30KB", out=tmp_path / "model")
    again = leanrec.train(events, config=tmp_path / "model.toml", quiet=True)
    assert again._data == found._data
    assert found.metrics["ndcg@10"] > 5 * found.metrics["popular_ndcg@10"]


def test_a_model_that_learned_nothing_says_so(caplog, shop):
    leanrec.train(shop[0], **ORDERED | {"epochs": 2})
    assert "no better than" not in caplog.text
    items = np.random.default_rng(0).zipf(1.3, 6000) % 300
    leanrec.train({"user": np.arange(6000) // 6, "item": items}, **ONE_FIT)
    assert "no better than recommending the most popular items" in caplog.text


@pytest.mark.parametrize("form", ["{}", "{:,}"])
def test_items_whose_ids_are_written_otherwise_are_warned_of(caplog, form):
    events = {"user": np.arange(200) // 5, "item": 1000 + np.arange(200) % 17}
    items = [{"item": form.format(1000 + at), "kind": f"k{at % 3}"} for at in range(17)]
    leanrec.train(events, items=items, **ONE_FIT | {"epochs": 1})
    assert ("100% of the log's items are not in --items" in caplog.text) == (form != "{}")


def test_stale_items_give_way_to_this_hours():
    log = news_log(1500, 37, 600, 15, 2).to_pandas()
    hours = (log["time"] - START) // 3600
    earlier, later = log[hours < 36], log[hours == 36]
    options = ONE_FIT | {"time": "time", "epochs": 4}
    fresh = leanrec.train(earlier, **options)
    timeless = leanrec.train(earlier, **options, half_life=0)
    recall, stale = (one.evaluate(later, events=earlier) for one in (fresh, timeless))
    assert "half_life" in fresh.config
    assert (
        recall["recall@10"]
        > 1.05 * recall["popular"]["recall@10"]
        > 3 * stale["popular"]["recall@10"]
    )
    assert recall["recall@10"] > 1.2 * stale["recall@10"]


def test_an_update_learns_new_users_and_lists_new_items(shop, stock, tmp_path):
    earlier, later = shop
    old = earlier["user"].str.len() == 5
    first = leanrec.train(earlier[old], **ORDERED, items=stock, checkpoint=tmp_path, budget="80KB")
    arrivals = pd.DataFrame({"item": ["new-hat", "new-pen"], "aisle": ["hats", "pens"]})
    arrivals = arrivals.assign(price=[None, 3.5], brands="all")
    model = leanrec.update(tmp_path, earlier[~old], items=arrivals, quiet=True)
    before, after = (one.evaluate(later, exclude=earlier) for one in (first, model))
    assert (before["unknown_users"], after["unknown_users"]) == (1000, 0) and model.nbytes <= 80_000
    assert model.evaluate(later, events=earlier)["recall@10"] > 0.4
    best = items(model.recommend(history=["hats-1", "hats-20", "hats-40"], k=30))
    assert "new-hat" in best and "new-pen" not in best
    assert items(model.recommend("u1", where={"aisle": "pens", "price": 3.5})).count("new-pen") == 1
    assert leanrec.update(tmp_path, earlier[~old], items=arrivals, quiet=True)._data == model._data


@pytest.mark.parametrize("embedding", ["auto", "hash", "residual", "dhe:depth=2,imitate=40"])
def test_an_update_of_one_event_forgets_nothing(shop, tmp_path, embedding):
    options = ORDERED | {"epochs": 3, "embedding": embedding, "no_users": True}
    first = leanrec.train(shop[0], **options, checkpoint=tmp_path)
    model = leanrec.update(tmp_path, [{"user": "new", "item": "new", "step": 0}], quiet=True)
    before, after = (one.evaluate(shop[1], events=shop[0])["recall@10"] for one in (first, model))
    assert after > 0.95 * before and model.metrics == first.metrics
    assert model.item_ids == [*first.item_ids, "new"]


@pytest.mark.parametrize("time", ["step", None])
def test_the_smallest_log_and_the_smallest_budget(shop, time):
    tiny = {"user": [1, 1, 1, 2, 2, 3], "item": [1, 2, 3, 1, 2, 3], "step": range(6)}
    assert items(leanrec.train(tiny, **EVENTS, time=time).recommend(history=[1, 2])) == [3]
    with pytest.raises(leanrec.BudgetError) as refusal:
        leanrec.train(shop[0][:3000], **EVENTS, time=time, budget=100, epochs=1)
    least = refusal.value.smallest
    assert (
        leanrec.train(shop[0][:3000], **EVENTS, time=time, budget=least, epochs=1).nbytes <= least
    )


def test_validation_events_stay_out(shop):
    model = leanrec.train(shop[0], **ORDERED, valid=shop[1])
    assert model.inspect()["held_out_rows"] == 0
    found = model.evaluate(shop[1], events=shop[0])
    assert model.metrics["ndcg@10"] == pytest.approx(found["ndcg@10"])


@pytest.mark.parametrize("kind", ["ordered", "unordered"])
def test_an_export_scores_and_ranks_as_the_model_does(request, kind, tmp_path):
    model = request.getfixturevalue(kind)
    model.export(path := tmp_path / "shop.onnx")
    onnx.checker.check_model(path)
    histories = [["hats-3", "new", "pens-9", "hats-3"], ["teas-1"], []]
    rows = [{"user": "u1", "item": i, "history": h} for h in histories for i in ("hats-5", "new")]
    exported = leanrec.load(path)
    assert exported.predict(rows) == pytest.approx(model.predict(rows), rel=0.01, abs=1e-6)
    with pytest.raises(leanrec.OptionError, match="only scores"):
        exported.recommend("u1")

    session = onnxruntime.InferenceSession(path)
    note = session.get_modelmeta().custom_metadata_map["leanrec_items"]
    ids = json.loads(zlib.decompress(base64.b64decode(note)))
    keys = np.array([[*keys_of(h), *[PADDING] * (4 - len(h))] for h in histories[:2]])
    feed = {"history": keys, "k": np.array([5])}
    places, scores = session.run(["best_items", "best_scores"], feed)
    for history, own, own_scores in zip(histories, places, scores, strict=False):
        wanted = model.recommend(history=history, k=5)
        assert [ids[place] for place in own] == items(wanted)
        assert own_scores == pytest.approx([row["score"] for row in wanted], abs=0.01)
    if kind == "ordered":
        pairs = [{"user": "u1", "item": "hats-5"}, {"user": "u2", "item": "pens-5"}]
        assert exported.predict(pairs) == pytest.approx(model.predict(pairs), rel=0.01)
        feed = {"user": keys_of(["u1", "u2"]), "k": np.array([1])}
        places = session.run(["best_items"], feed)[0]
        assert [ids[place] for place in places[:, 0]] == items(model.recommend(["u1", "u2"], 1))


def test_recommending_imports_no_pytorch(ordered, tmp_path):
    ordered.save(tmp_path / "model")
    program = (
        "import sys, leanrec; model = leanrec.load(sys.argv[1]); model.recommend('u1'); "
        "model.recommend(history=['hats-1']); model.similar('hats-1'); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)
