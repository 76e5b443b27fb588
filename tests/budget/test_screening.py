"""Wide, short logs."""

import numpy as np
import pytest

import leanrec
from leanrec.budget import screening
from leanrec.objectives import Binary
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read

ROWS = 2400
COLUMNS = 130


def wide(effects, seed=0):
    """Columns of three IDs. The first ones move the logit by their `effects`."""
    random = np.random.default_rng(seed)
    ids = random.integers(3, size=(COLUMNS, ROWS))
    logit = effects @ (ids[: len(effects)] - 1)
    columns = {f"c{at}": np.array(["a", "b", "c"])[own] for at, own in enumerate(ids)}
    return {"label": random.random(ROWS) < Binary().predict(logit), **columns}


def idle(rows, kept=(), **options):
    return screening.idle_columns(read(rows, TrainOptions.parse(label="label", **options)), kept)


def test_the_search_starts_from_the_columns_that_tell_and_those_that_are_named(tmp_path):
    effects = np.full(4, 1.0)
    options = {"effort": "low", "epochs": 8, "quiet": True}
    model = leanrec.train(wide(effects), "label", categorical="c99", **options)
    kept = {f"c{at}" for at in range(COLUMNS)} - set(model.inspect()["dropped"])
    assert {"c0", "c1", "c2", "c3", "c99"} <= kept and len(kept) < 12
    assert model.evaluate(wide(effects, seed=1))["auc"] > 0.8


def test_many_weak_columns_all_stay():
    assert idle(wide(np.full(COLUMNS, 0.25))) == ()


def test_a_long_log_is_not_screened(monkeypatch):
    monkeypatch.setattr(screening, "_ROWS_PER_COLUMN", 10)
    assert idle(wide(np.ones(2))) == ()


@pytest.mark.parametrize("objective", ["regression", "multiclass"])
def test_a_trend_in_a_number_is_kept_for_any_kind_of_label(objective, monkeypatch):
    monkeypatch.setattr(screening, "_MANY_COLUMNS", 20)
    monkeypatch.setattr(screening, "_LEAST_KEPT", 0)
    random = np.random.default_rng(0)
    values = random.normal(size=(20, 500))
    labels = 0.6 * values[7] + random.normal(size=500)
    if objective == "multiclass":
        labels = np.array(["low", "middle", "high"])[np.digitize(labels, [-0.5, 0.5])]
    rows = {"label": labels, **{f"c{at}": own for at, own in enumerate(values)}}
    found = idle(rows, kept=["c3"], objective=objective)
    assert len(found) >= 16 and not {"c3", "c7"} & set(found)


def test_a_weak_column_that_surely_matters_is_told_from_noise_and_from_a_time():
    random = np.random.default_rng(0)
    weak, noise, day = random.integers(5, size=(3, 20_000))
    rows = {"weak": weak, "noise": noise, "ts": 1_700_000_000 + 86_400 * day}
    rows["label"] = random.random(20_000) < 0.3 + 0.03 * weak + 0.05 * day
    assert screening.telling_columns(read(rows, TrainOptions(label="label"))) == ("weak",)
