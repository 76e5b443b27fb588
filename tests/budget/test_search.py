from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import leanrec
from leanrec.budget import crosses
from leanrec.budget.optimism import optimism, row_costs
from leanrec.budget.plan import plan
from leanrec.budget.proposals import Proposals
from leanrec.budget.variants import counts, variant
from leanrec.features.counters import levels
from leanrec.features.examples import Examples, Layout
from leanrec.objectives import Binary, metrics
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read
from leanrec.training.fit import Fit
from leanrec.training.staged import Run


def habits(rows, seed):
    """Each user likes a few items, in no pattern that a short vector can hold."""
    random, liked = (
        np.random.default_rng(seed),
        np.random.default_rng(0).integers(400, size=(300, 4)),
    )
    users, labels = random.integers(300, size=rows), random.random(rows) < 0.35
    items = np.where(
        labels, liked[users, random.integers(4, size=rows)], random.integers(400, size=rows)
    )
    labels ^= random.random(rows) < 0.03
    return {"label": labels, "user": users, "item": items, "zip": users * 7 % 251 + 1000}


def test_auto_finds_a_counter_and_its_config_makes_the_same_file(cli, tmp_path):
    pd.DataFrame(habits(9000, 1)).to_csv("a.csv", index=False)
    result = cli("train a.csv --label label --budget 12KB --effort low --out first")
    assert "count(user:item)" in result.out and "cannot be updated" in result.err
    model, test = leanrec.load("first"), habits(3000, 2)
    assert model.nbytes <= 12_000 and model.evaluate(test)["auc"] > 0.88
    assert model.evaluate(test)["calibration"] == pytest.approx(1, abs=0.06)
    assert cli("train a.csv --config first.toml --out second").err.count("Training (") == 2
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert not (tmp_path / "second.toml").exists()


def test_a_config_of_the_users_own_is_never_replaced(log, tmp_path):
    (own := tmp_path / "model.toml").write_text("label = 'mine'")
    leanrec.train(log[:500], "label", model="lr", effort="low", out=tmp_path / "model", quiet=True)
    assert own.read_text() == "label = 'mine'"


def test_a_training_row_is_counted_as_a_new_one_would_be():
    rows, options = (
        habits(2000, 1),
        TrainOptions(label="label", counter="user:item", valid=habits(500, 2)),
    )
    base = read(rows, options)
    dataset = variant(base, options, counts(base, options))
    pairs, labels = rows["user"] * 1000 + rows["item"], rows["label"]
    same = (pairs[:, None] == pairs) & ~np.eye(2000, dtype=bool)
    found = dataset.vocabulary.keys[dataset.train.load(0).singles[:, -1]]
    wanted = levels(same.sum(1), same @ labels.astype(int))
    assert np.all((found == wanted) | (found == 0)) and np.mean(found[wanted >= 6] > 0) > 0.95


def test_a_counter_short_of_room_keeps_its_keys_and_shows_training_its_false_matches():
    options = TrainOptions(label="label", counter="user:item", valid=habits(4000, 2))
    base = read(habits(9000, 1), options)
    roomy = variant(base, options, counts(base, options))
    tight = variant(base, options.model_copy(update={"budget": 2800}), counts(base, options))
    assert len(tight.counters.encoded) < 0.65 * 2800
    positives = [np.count_nonzero(one.counters.levels >= 6) for one in (roomy, tight)]
    assert positives[1] > 0.8 * positives[0] > 0.6 * 2800 / 2.75

    def false_matches(examples_of):
        truly, found = (
            one.vocabulary.keys[examples_of(one).singles[:, -1]] for one in (roomy, tight)
        )
        return np.mean(found[truly < 6] >= 6)

    in_training = false_matches(lambda dataset: dataset.train.load(0))
    assert in_training == pytest.approx(false_matches(lambda dataset: dataset.valid), rel=0.6)
    assert 0 < in_training < 2**-6


def test_a_column_that_another_gives_is_proposed_and_can_be_dropped(quick):
    rows = habits(6000, 1)
    dataset = read(rows, TrainOptions(label="label"))
    assert (Proposals(dataset).redundant([]), Proposals(dataset).redundant(["zip"])) == (
        ("zip",),
        (),
    )
    valid = habits(1000, 2)
    dropped, ignored = quick(rows, valid=valid, drop="zip"), quick(rows, valid=valid, ignore="zip")
    assert np.array_equal(dropped.predict(rows), ignored.predict(rows))


def test_the_best_of_many_useless_models_is_reported_as_useless():
    random, raw, honest = np.random.default_rng(0), [], []
    for _ in range(12):
        labels = np.float32(random.integers(2, size=400))
        valid = Examples(Layout((0,), (False,)), np.zeros((400, 1)), [], labels)
        logits = list(0.3 * random.normal(size=(20, 400)))
        losses = [row_costs(Binary(), valid, one) for one in logits]
        winner = int(np.argmin(np.sum(losses, 1)))
        raw.append(metrics.auc(labels, logits[winner]))
        honest.append(raw[-1] - optimism(Binary(), valid, logits, losses, winner)[0])
    assert np.mean(raw) > 0.54 and np.mean(honest) == pytest.approx(0.5, abs=0.015)


def test_effort_and_given_options_set_how_many_fits_there_are(monkeypatch, log):
    fits, start = [], Fit.__init__
    monkeypatch.setattr(Fit, "__init__", lambda *given: fits.append(given[2]) or start(*given))

    def count(**options):
        fits.clear()
        leanrec.train(
            log[:1500],
            "label",
            valid=log[1500:1800],
            embedding="table",
            epochs=2,
            quiet=True,
            **options,
        )
        return len(fits)

    assert count(model="fm", l2=0.01) == 1
    assert count(effort="low") == 2 < count() < count(effort="high")
    count(dim=3, lr=0.01, effort="high")
    assert {(recipe.dim, recipe.lr) for recipe in fits} == {(3, 0.01)}


def test_auto_tries_res_embedding_where_there_are_histories(log, fresh, capsys):
    options = {"history": "history:item", "valid": fresh, "effort": "low", "epochs": 3}
    leanrec.train(log[:2000], "label", **options)
    notes = capsys.readouterr().err
    assert 0 <= notes.index("Training (pnn") < notes.index("Training (deepfm")


def parities(rows, seed, useless=True):
    """The user's and the item's parity interact. The true probabilities reach an AUC of 0.8."""
    random = np.random.default_rng(seed)
    users, items = random.integers(100, size=(2, rows))
    labels = random.random(rows) < np.where(users % 2 == items % 2, 0.8, 0.2)
    others = {
        "tags": random.integers(200, size=(rows, 3)).tolist(),
        "shop": [f"s{shop}" for shop in random.integers(300, size=rows)],
        "ts": 1_700_000_000 + np.sort(random.integers(10**7, size=rows)),
    }
    return {"label": labels, "user": users, "item": items} | (others if useless else {})


def test_an_interaction_with_no_main_effects_is_found_and_useless_columns_dropped(tmp_path):
    model = leanrec.train(parities(6000, 2), "label", quiet=True, out=tmp_path / "model")
    found = model.inspect()
    assert model.evaluate(parities(4000, 12))["auc"] > 0.77
    assert "shop" in found["dropped"] and found["importance"]["shop"] == 0
    assert found["columns"]["shop"]["bytes"] == 0 and not model.embeddings("shop", ["s1"]).any()
    again = leanrec.train(parities(6000, 2), config=tmp_path / "model.toml", quiet=True)
    assert np.array_equal(again.predict(parities(50, 2)), model.predict(parities(50, 2)))


def test_the_pair_that_a_model_misses_is_proposed_as_a_cross(quick):
    random = np.random.default_rng(0)
    ids = random.integers(12, size=(5, 9000))
    table = random.normal(size=(12, 12))
    rows = dict(zip("abcde", ids.astype(str), strict=True))
    rows["label"] = random.random(9000) < Binary().predict(table[ids[1], ids[3]] + ids[0] / 6 - 1)
    options = TrainOptions(label="label", model="lr", l2=1e-3, epochs=3)
    dataset = read(rows, options)
    fit = Fit(dataset, plan(dataset, options).recipe, None, Run(torch.device("cpu")))
    fit.advance()
    assert list(map(set, crosses.propose(fit, np.ones(5)))) == [{"b", "d"}]
    linear = {"model": "lr", "dim": None, "hidden": None}
    assert (
        quick(rows, crossed="b:d", **linear).metrics["auc"]
        > quick(rows, **linear).metrics["auc"] + 0.08
    )


def test_by_gauc_the_search_prefers_what_ranks_within_groups(log):
    groups = np.repeat(np.arange(100), 20)
    random = np.random.default_rng(0)
    level, own = 3 * random.normal(size=100)[groups], random.normal(size=2000)
    labels = np.float32(random.random(2000) < Binary().predict(level + own))
    valid = Examples(Layout((0,), (False,)), np.zeros((2000, 1)), [], labels)
    by_loss, by_gauc = (
        [row_costs(Binary(), rows, raw).mean() for raw in (level, own)]
        for rows in (valid, replace(valid, groups=groups))
    )
    aucs, sizes = metrics.group_aucs(labels, own, None, groups)
    assert by_loss[0] < by_loss[1]
    assert by_gauc == pytest.approx([0.5, 1 - np.average(aucs, weights=sizes)])
    options = {"group": "user", "metric": "gauc", "epochs": 2, "effort": "low", "quiet": True}
    model = leanrec.train(log[:3000], "label", valid=log[3000:4000], **options)
    assert model.evaluate(log[4000:], "user")["gauc"] > 0.7


def test_rounding_without_a_budget_costs_next_to_nothing(quick, log, fresh):
    exact = quick(log, valid=fresh, embedding="adaptive:tolerance=1e-7")
    rounded, budgeted = (quick(log, valid=fresh, budget=budget) for budget in (None, "1MB"))
    assert rounded.metrics["log_loss"] < 1.001 * exact.metrics["log_loss"]
    assert rounded.nbytes < exact.nbytes and rounded.metrics == budgeted.metrics
