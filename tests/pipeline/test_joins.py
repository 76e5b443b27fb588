"""Side tables, on generated logs in which most items are too rare to be learned by their IDs."""

import logging

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import leanrec

WORLD = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {
        "item": np.arange(3000),
        "kind": WORLD.choice(["book", "shoe", "toy", "tool"], 3000),
        "price": WORLD.lognormal(size=3000).round(2),
        "tags": [list(WORLD.choice(list("abcdef"), WORLD.integers(3), False)) for _ in range(3000)],
        "added": pd.to_datetime(1.7e9 + WORLD.integers(10**7, size=3000), unit="s"),
    }
)
USERS = pd.DataFrame(
    {"user": [f"u{n}" for n in range(800)], "plan": WORLD.choice(["free", "pro"], 800)}
)
SIDE = ["kind", "price", "tags", "added", "plan"]


def clicks(rows, seed, items=(0, 2000)):
    random = np.random.default_rng(seed)
    log = pd.DataFrame(
        {"user": random.choice(USERS["user"], rows), "item": random.integers(*items, rows)}
    )
    whole = log.merge(ITEMS, how="left").merge(USERS, how="left")
    raw = whole["kind"].map({"book": 2, "shoe": -2, "toy": 0.5, "tool": 0}) - np.log(whole["price"])
    raw += whole["tags"].map(lambda tags: int("a" in tags)) - (whole["plan"] == "pro")
    return log.assign(label=random.random(rows) < expit(raw))


LOG, COLD = clicks(6000, 1), clicks(1500, 2, (2000, 3000))
BY_HAND = COLD.merge(ITEMS, how="left").merge(USERS, how="left")


@pytest.fixture(scope="module")
def joined(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    options = {"join": [ITEMS, USERS], "budget": "40KB", "checkpoint": folder / "state", "l2": 3e-3}
    return quick(LOG, epochs=8, **options), folder


def test_items_that_the_log_lacks_are_scored_by_their_columns(joined):
    model, _ = joined
    found = model.inspect()
    assert roc_auc_score(COLD["label"], model.predict(COLD)) > 0.82
    assert model.nbytes <= 40_000 and sum(found["parts"].values()) == model.nbytes
    assert found["parts"]["joins"] > 1000 and found["columns"]["kind"]["joined_on"] == "item"
    assert next(iter(found["importance"])) == "kind"


def test_every_way_of_joining_gives_one_score(joined):
    model, folder = joined
    rows = pd.concat([BY_HAND[:200], BY_HAND[:50].assign(item=-5), BY_HAND[:50].assign(kind="toy")])
    rows.loc[rows.index % 3 == 0, ["kind", "price", "tags"]] = None
    bare = rows.drop(columns=SIDE)
    assert np.array_equal(model.predict(COLD), model.predict(BY_HAND))
    model.export(folder / "model.onnx")
    exported = leanrec.load(folder / "model.onnx")
    for given in (rows, bare):
        scores = model.predict(given)
        plain = given.drop(columns="added", errors="ignore").astype(object)
        records = plain.where(plain.notna(), None).to_dict("records")
        assert model._reader.read(records)
        assert np.array_equal(
            model.predict(records), model.predict(given.drop(columns="added", errors="ignore"))
        )
        assert_allclose(exported.predict(given), scores, atol=1e-5)


@pytest.mark.parametrize("item", [5, 999_999])
@pytest.mark.parametrize("name", ["kind", "Kind"])
def test_a_row_that_brings_a_column_uses_its_own(joined, item, name):
    rows = [{"user": "u1", "item": item, name: kind} for kind in ("book", "shoe")]
    book, shoe = joined[0].predict(rows)
    assert book > shoe + 0.3


def test_folded_columns_reach_cold_keys_and_store_nothing(quick):
    options = {"join": ITEMS, "fold": "kind,price,tags,added", "l2": 1e-3, "epochs": 10}
    model = quick(LOG, model="lr", dim=None, hidden=None, budget="6KB", **options)
    found = model.inspect()
    assert roc_auc_score(COLD["label"], model.predict(COLD)) > 0.78
    assert not found["parts"]["joins"] and list(model.roles) == ["user", "item"]
    assert found["folded"] == {"item": ["kind", "price", "tags", "added"]}


def test_a_tight_budget_folds_what_it_cannot_store_and_the_config_repeats_it(tmp_path):
    ITEMS.to_parquet(tmp_path / "items.parquet")
    options = {"join": tmp_path / "items.parquet", "budget": "7KB", "effort": "low", "quiet": True}
    model = leanrec.train(LOG, "label", out=tmp_path / "model", **options)
    assert (
        model.nbytes <= 7000
        and "kind" in model.roles
        and "added" in model.inspect()["folded"]["item"]
    )
    again = leanrec.train(LOG, config=tmp_path / "model.toml", quiet=True)
    assert np.array_equal(again.predict(COLD), model.predict(COLD))


def test_an_update_keeps_its_tables_or_takes_new_ones(joined):
    _, folder = joined
    updated = leanrec.update(folder / "state", clicks(1500, 3), quiet=True)
    assert roc_auc_score(COLD["label"], updated.predict(COLD)) > 0.82
    new = pd.concat([ITEMS, ITEMS[:2].assign(item=[7001, 7002], kind=["book", "shoe"], price=1)])
    updated = leanrec.update(folder / "state", clicks(1500, 4), join=new, quiet=True)
    book, shoe = updated.predict([{"user": "u1", "item": 7001}, {"user": "u1", "item": 7002}])
    assert book > shoe + 0.3


def test_keys_match_however_they_are_written_and_strays_are_counted(quick, tmp_path, caplog):
    table = ITEMS[["kind", "item"]][:1000].rename(columns={"item": "Item"}).astype({"Item": float})
    (tmp_path / "items.csv").write_text("Catalogue\n" + table.to_csv(sep=";", index=False))
    with caplog.at_level(logging.INFO, "leanrec"):
        model = quick(LOG, join=tmp_path / "items.csv")
    share = 100 * (LOG["item"] >= 1000).mean()
    assert f"In {share:.3g}% of the log's rows, item matches no key" in caplog.text
    assert "kind" in model.roles


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([pd.concat([ITEMS, ITEMS[7:9]])], {}, "duplicate keys: item '7'"),
        ([ITEMS.assign(item=ITEMS["item"] + 10**6)], {}, "No item of the log matches"),
        ([ITEMS.rename(columns={"item": "sku"})], {}, "first column .* is its key"),
        ([ITEMS[["item"]]], {}, "beside the key"),
        ([ITEMS, USERS.assign(kind=1)], {}, "'kind' .* another --join table"),
        ([ITEMS, ITEMS], {}, "Two --join tables"),
        ([ITEMS.assign(label=1)], {}, "from the log alone"),
        ([ITEMS], {"ignore": "item"}, "key of --join"),
        ([ITEMS], {"fold": "user"}, "--join tables"),
    ],
)
def test_tables_that_are_refused(quick, tables, options, message):
    with pytest.raises(leanrec.LeanRecError, match=message):
        quick(LOG[:800], join=tables, **options)
