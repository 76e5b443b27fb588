"""The saved model learns the rows that validation used."""

import numpy as np
import pandas as pd
import pytest

from leanrec.pipeline import saving


def with_a_launch(rows=3000):
    """A log in whose last tenth alone an item appears, which nearly everyone takes."""
    random = np.random.default_rng(0)
    launched = (np.arange(rows) > 0.9 * rows) & (random.random(rows) < 0.5)
    item = np.where(launched, 99, random.integers(20, size=rows))
    probs = np.where(launched, 0.95, 0.1 + 0.3 * (item % 2))
    ids = {"user": random.integers(30, size=rows), "item": item}
    when = pd.Timestamp("2024-03-01") + pd.to_timedelta(range(rows), "min")
    return pd.DataFrame(ids | {"when": when, "label": random.random(rows) < probs})


@pytest.mark.parametrize(
    "options",
    [
        {"budget": "8KB", "epochs": None},
        {"counter": "user:item"},
        {"embedding": "pep:density=0.5"},
        {"embedding": "hash"},
        {"embedding": "local", "model": "wide-deep", "dim": None},
        {"columns": {"item": "qr"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("long_log", [False, True])
def test_an_item_of_the_latest_rows_is_learned(quick, monkeypatch, options, long_log):
    if long_log:
        monkeypatch.setattr(saving, "LONG_LOG", 1000)
    rows = with_a_launch()
    model, latest = quick(rows, l2=3e-3, batch_size=64, **options), rows[2700:]
    scores = model.predict(latest)
    assert scores[latest.item == 99].mean() > scores[latest.item != 99].mean() + 0.2
    found = model.inspect()
    assert (found["training_rows"], found["held_out_rows"]) == (3000, 600)


def test_the_figures_are_those_of_a_model_that_had_not_learned_them(quick):
    rows = with_a_launch()
    model, blind = quick(rows), quick(rows[:2400], valid=rows[2400:])
    assert model.metrics["auc"] == pytest.approx(blind.metrics["auc"], abs=0.08)
    assert model.evaluate(rows[2400:])["auc"] > model.metrics["auc"] + 0.08
    assert blind.evaluate(rows[rows.item == 99])["unseen"]["item"] == 1
    assert blind.inspect()["held_out_rows"] == 0


def test_a_recommender_learns_its_held_out_events(quick):
    events = [
        {"user": user, "item": "new" if at == 5 else f"i{(user + at * at) % 40}", "at": at}
        for user in range(200)
        for at in range(6)
    ]
    model = quick(events, None, user="user", item="item", time="at", model="fm")
    assert {row["item"] for row in model.recommend(range(20), k=1)} == {"new"}
