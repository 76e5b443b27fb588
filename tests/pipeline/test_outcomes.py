"""Each objective, and several at once, from a raw log through every interface."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss, roc_auc_score

import leanrec
from leanrec.serving.app import Settings, create_app
from leanrec.sklearn import LeanRecClassifier, LeanRecRegressor

FEATURES = ["user", "item", "price"]
SEVERAL = "click,bought,seconds,colour,visits"
CLASSES = ["blue", "green", "red"]


def outcomes(rows, seed):
    """Generated labels of each kind, and each one's true mean as `true_...`."""
    random = np.random.default_rng(seed)
    world = np.random.default_rng(0).normal(size=(8, 30))
    users, items = random.integers(30, size=(2, rows))
    price = random.lognormal(size=rows)
    taste = world[0, users] + world[1, items] + world[2, users] * world[3, items]
    other = world[4, users] + np.log(price) / 2
    shares = softmax(np.c_[taste, other, world[5, items]], 1)
    click = random.random(rows) < expit(taste)
    rate = np.exp(other / 2)
    return pd.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": items,
            "price": price,
            "click": click,
            "bought": np.where(click, random.random(rows) < expit(2 * other), np.nan),
            "seconds": random.normal(5000 + 1000 * taste, 500),
            "colour": np.take(CLASSES, (shares.cumsum(1) > random.random((rows, 1))).argmax(1)),
            "visits": random.poisson(rate),
            "spend": 100 * random.gamma(random.poisson(rate), 1),
            "chance": expit(taste),
            "true_bought": expit(2 * other),
            "true_seconds": 5000 + 1000 * taste,
            "true_visits": rate,
            "true_spend": 100 * rate,
            "true_chance": expit(taste),
            **{f"true_{name}": own for name, own in zip(CLASSES, shares.T, strict=True)},
        }
    )


TRAIN, TEST = outcomes(8000, 1), outcomes(1500, 2)


def fit(quick, labels, rows=TRAIN, **options):
    return quick(rows[FEATURES + labels.split(",")], labels, **{"epochs": 8} | options)


def explained(truth, found):
    return 1 - np.mean((truth - found) ** 2) / np.var(truth)


@pytest.fixture(scope="module")
def several(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    options = {"out": folder / "model", "checkpoint": folder / "state", "hidden": 32, "epochs": 12}
    return fit(quick, SEVERAL, objective="visits=poisson", budget="9KB", **options), folder


@pytest.mark.parametrize(
    ("label", "objective"),
    [("seconds", None), ("visits", "poisson"), ("spend", "tweedie"), ("chance", "binary")],
)
def test_a_number_is_predicted_in_its_own_units(quick, label, objective):
    model = fit(quick, label, objective=objective, budget="6KB", l2=2e-3)
    scores = model.predict(TEST)
    assert model.nbytes <= 6000 and model.outputs == ["score"]
    assert explained(TEST[f"true_{label}"], scores) > 0.85
    assert scores.mean() == pytest.approx(TEST[f"true_{label}"].mean(), rel=0.06)
    raw = pd.DataFrame(model.explain(TEST).to_pydict()).sum(axis=1)
    link = {None: np.asarray, "binary": logit}.get(objective, np.log)
    assert_allclose(raw, link(scores), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "lr", "dim": None, "hidden": None},
        {"model": "fm", "hidden": None},
        {"model": "dcn"},
        {"model": "autoint", "hidden": 8},
        {"model": "pnn", "embedding": "hash"},
        {"model": "wide-deep", "embedding": "local", "dim": None},
    ],
    ids=lambda options: options["model"],
)
def test_classes_under_each_kind_of_backbone(quick, options):
    model = fit(quick, "colour", epochs=5, **options)
    scores = model.predict(TEST)
    assert model.outputs == [f"score_{name}" for name in CLASSES]
    assert_allclose(scores.sum(1), 1)
    assert log_loss(TEST["colour"], scores) < 0.92  # knowing nothing is 1.09
    assert_allclose(model.predict(TEST[:3].to_dict("records")), scores[:3], atol=1e-5)
    assert model.evaluate(TEST)["log_loss"] == pytest.approx(log_loss(TEST["colour"], scores))


def test_several_labels_share_one_file(several):
    model, _ = several
    scores = pd.DataFrame(model.predict(TEST), columns=model.outputs)
    classes = [f"score_{name}_colour" for name in CLASSES]
    assert list(scores) == [
        "score_click",
        "score_bought",
        "score_seconds",
        *classes,
        "score_visits",
    ]
    truths = ["chance", "bought", "seconds", *CLASSES, "visits"]
    for truth, output in zip(truths, scores, strict=True):
        assert explained(TEST[f"true_{truth}"], scores[output]) > 0.75, output
    assert model.nbytes <= 9000 and model.inspect()["engine"] == "kernel"
    assert model.predict(TEST[:0]).shape == (0, 7)
    assert np.array_equal(model.predict(TEST[:5].to_dict("records")), scores[:5])


def test_a_missing_label_counts_for_nothing(several):
    model, _ = several
    clicked = TEST[TEST["click"]]
    found = model.evaluate(TEST)["labels"]["bought"]
    assert found["rows"] == len(clicked)
    assert found["auc"] == pytest.approx(
        roc_auc_score(clicked["bought"], model.predict(clicked)[:, 1])
    )
    assert found["calibration"] == pytest.approx(1, abs=0.1)
    assert set(model.metrics["labels"]["seconds"]) == {"rmse", "mae"}


def test_several_labels_through_the_commands(several, cli):
    model, folder = several
    TEST.to_csv("rows.csv", index=False)
    rows = list(csv.DictReader(io.StringIO(cli(f"predict {folder}/model rows.csv").out)))
    scores = model.predict(TEST)
    assert_allclose([[float(row[name]) for name in model.outputs] for row in rows], scores, 1e-5)
    assert [row["prediction_colour"] for row in rows] == [
        CLASSES[at] for at in scores[:, 3:6].argmax(1)
    ]
    report = json.loads(cli(f"evaluate {folder}/model rows.csv --json").out)
    assert list(report["labels"]) == SEVERAL.split(",")
    assert "RMSE" in cli(f"evaluate {folder}/model rows.csv --by item --group user").out
    assert "deviance" in cli(f"inspect {folder}/model").out
    assert cli(f"explain {folder}/model rows.csv --out parts.parquet --keep user").code == 0
    parts = pd.read_parquet("parts.parquet")
    assert_allclose(parts.filter(like="_seconds").sum(axis=1), scores[:, 2], rtol=1e-4)
    assert parts["user"].tolist() == TEST["user"].tolist()


def test_several_labels_over_http_and_onnx(several):
    model, folder = several
    rows = TEST[FEATURES][:4].to_dict("records")
    with TestClient(create_app(Settings(model=folder / "model"))) as client:
        answer = client.post("/predict", json={"rows": rows}).json()
    assert answer["outputs"] == model.outputs and answer["scores"] == model.predict(rows).tolist()
    assert set(answer["prediction_colour"]) <= set(CLASSES)
    model.export(folder / "model.onnx")
    assert_allclose(
        leanrec.load(folder / "model.onnx").predict(TEST), model.predict(TEST), 1e-3, 1e-5
    )


def test_an_update_learns_each_label(several):
    model, folder = several
    later = outcomes(8000, 3)
    later["seconds"] += 2000 * (later["user"] == "u3")
    updated = leanrec.update(folder / "state", later, quiet=True)
    moved = (updated.predict(TEST) - model.predict(TEST))[:, 2]
    assert moved[TEST["user"] == "u3"].mean() > 700 > 5 * abs(np.median(moved))
    with pytest.raises(leanrec.DataError, match="'pink' is none of the model's classes"):
        leanrec.update(folder / "state", later.assign(colour="pink"), quiet=True)


def test_a_class_that_training_lacked_counts_against_accuracy(several, caplog):
    model, _ = several
    strange = pd.concat([TEST, TEST.assign(colour="pink")])
    before, after = (model.evaluate(rows)["labels"]["colour"] for rows in (TEST, strange))
    assert after["accuracy"] == pytest.approx(before["accuracy"] / 2)
    assert after["log_loss"] == pytest.approx(before["log_loss"])
    assert "1,500 rows are of a class" in caplog.text


def test_compare_goes_by_the_labels_own_metric(tmp_path):
    options = {
        "model": "fm",
        "dim": 4,
        "l2": 1e-3,
        "epochs": 4,
        "quiet": True,
        "embeddings": "auto",
    }
    rows = TRAIN[[*FEATURES, "seconds", "click"]]
    page = tmp_path / "page.html"
    found = leanrec.compare(rows, "seconds,click", budgets="5KB", test=TEST, out=page, **options)
    (model,) = found["models"]
    low, high = model["rmse_interval"]
    assert found["metric"] == "rmse" and 450 < low < model["rmse"] < high < 1000
    assert model["labels"]["click"]["auc"] > 0.75 and "RMSE against bytes" in page.read_text()


def test_ratings_take_user_and_item_as_columns(quick):
    ratings = TRAIN[["user", "item"]].assign(
        rating=(TRAIN["seconds"] // 1500).clip(1, 5).astype(int)
    )
    with pytest.raises(leanrec.DataError, match="--objective"):
        quick(ratings, "rating")
    model = quick(ratings, "rating", objective="regression", user="user", item="item")
    assert model.evaluate(ratings)["r2"] > 0.7


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("click", {"objective": "price=regression"}, "not in --label"),
        ("click", {"objective": "ranking"}, "multiclass"),
        ("click", {"objective": "binary,poisson"}, "two objectives"),
        ("click", {"tweedie_power": 1.2}, "--objective tweedie"),
        ("click", {"metric": "gauc"}, "--group"),
        ("seconds", {"negative_rate": 0.5}, "two classes"),
        ("colour", {"counter": "user:item"}, "no order"),
        ("bought", {}, "no value|no label"),
    ],
)
def test_mistakes_are_named(quick, labels, options, message):
    with pytest.raises(leanrec.LeanRecError, match=message):
        fit(quick, labels, TRAIN[:500], **options)


def test_scikit_learn_takes_classes_and_numbers():
    options = {"model": "fm", "dim": 4, "l2": 1e-3, "epochs": 6}
    names = TRAIN["colour"].replace({"blue": "Red"})  # `Red` and `red` are two classes here
    classifier = LeanRecClassifier(**options).fit(TRAIN[FEATURES], names)
    assert classifier.predict_proba(TEST[FEATURES]).shape == (len(TEST), 3)
    assert classifier.score(TEST[FEATURES], TEST["colour"].replace({"blue": "Red"})) > 0.55
    regressor = LeanRecRegressor(**options).fit(TRAIN[FEATURES], TRAIN[["seconds", "visits"]])
    assert regressor.score(TEST[FEATURES], TEST[["true_seconds", "true_visits"]]) > 0.8
