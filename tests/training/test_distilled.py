import numpy as np
import pytest

import leanrec
from leanrec import OptionError
from leanrec.objectives import metrics


def tastes(rows, seed):
    """Few rows for each user and item, whose hidden vectors decide the label together."""
    users, items = np.random.default_rng(0).normal(size=(2, 150, 3))
    random = np.random.default_rng(seed)
    user, item = random.integers(150, size=(2, rows))
    logits = 1.5 * (users[user] * items[item]).sum(1)
    labels = random.logistic(size=rows) < logits
    return {"label": labels, "user": user, "item": item}


IDS = {"categorical": "user,item"}
RECIPE = IDS | {"model": "deepfm", "dim": 8, "hidden": "16", "l2": 3e-4, "lr": 0.02}


def trained(**options):
    return leanrec.train(tastes(7000, 1), "label", **RECIPE | options)


def test_a_model_learns_more_from_teachers_than_from_labels():
    test = tastes(20_000, 3)
    alone, taught = (
        trained(valid=tastes(2000, 2), teachers=count, quiet=True).evaluate(test)["log_loss"]
        for count in (0, 4)
    )
    assert taught < alone * 0.99


def test_the_search_distils_where_vectors_matter_and_its_config_makes_the_same_file(tmp_path):
    rows = tastes(7000, 1)
    first = leanrec.train(rows, "label", **IDS, budget="4KB", out=tmp_path / "first", quiet=True)
    assert "teachers = 4" in first.config and first.nbytes <= 4000
    leanrec.train(rows, config=tmp_path / "first.toml", out=tmp_path / "second", quiet=True)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_the_search_trains_no_teachers_for_an_additive_log(capsys):
    rows = tastes(4000, 1)
    rows["label"] = np.random.default_rng(0).logistic(size=4000) < rows["user"] % 5 - 2
    leanrec.train(rows, "label", **IDS)
    notes = capsys.readouterr().err
    assert "Training (lr" in notes and "Teacher" not in notes


def test_an_update_keeps_what_the_teachers_taught(tmp_path):
    test = tastes(20_000, 3)
    options = {"valid": tastes(2000, 2), "quiet": True}
    alone = trained(**options)
    taught = trained(**options, teachers=4, checkpoint=tmp_path / "run")
    assert np.array_equal(taught.predict(test), trained(**options, teachers=4).predict(test))
    updated = leanrec.update(tmp_path / "run", tastes(200, 4), **options)
    before, after, without = (
        metrics.auc(test["label"], model.predict(test)) for model in (taught, updated, alone)
    )
    assert after > (before + without) / 2 > without


def test_teachers_are_refused_for_events():
    with pytest.raises(OptionError, match="--teachers is for labelled rows"):
        leanrec.train(tastes(500, 1), user="user", item="item", teachers=2)
