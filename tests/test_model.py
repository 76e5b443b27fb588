import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import leanrec


def test_the_reported_metrics_are_those_of_the_saved_file(model, fresh):
    scores, labels = model.predict(fresh), fresh["label"].to_numpy()
    wanted = {
        "rows": len(fresh),
        "auc": roc_auc_score(labels, scores),
        "log_loss": log_loss(labels, scores),
    }
    assert model.metrics == pytest.approx(wanted, abs=1e-6)
    result = model.evaluate(fresh, group="user")
    assert {name: result[name] for name in wanted} == pytest.approx(wanted, abs=1e-6)
    assert result["calibration"] == pytest.approx(scores.mean() / labels.mean())
    assert result["normalised_entropy"] == pytest.approx(
        wanted["log_loss"] / log_loss(labels, [labels.mean()] * len(labels))
    )
    assert 0.7 < result["gauc"] < result["auc"]


def test_a_seed_gives_one_file_and_leaves_the_global_generator_alone(quick, log, tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        quick(log, seed=seed, budget="4KB", epochs=1, out=tmp_path / name)
    first, second, third = ((tmp_path / name).read_bytes() for name in "abc")
    assert first == second != third
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("embedding", ["table", "adaptive"])
def test_missing_unseen_and_padding_are_three_things(quick, embedding):
    random = np.random.default_rng(0)
    kinds = random.integers(4, size=12_000)
    ids = [["", f"once{row}", "usual", "other"][kind] for row, kind in enumerate(kinds)]
    tags = [[[None], [f"once{row}"], [], ["usual"]][kind] for row, kind in enumerate(kinds)]
    labels = random.random(12_000) < np.array([0.9, 0.1, 0.6, 0.35])[kinds]
    for name, column, probes in (
        ("id", ids, [None, "new", "usual"]),
        ("tags", tags, [[None], ["new"], []]),
    ):
        model = quick({"label": labels, name: column}, embedding=embedding, l2=1e-5)
        assert model.predict({name: probes}) == pytest.approx([0.9, 0.1, 0.6], abs=0.04)


def test_the_unseen_row_is_trained_when_no_id_is_rare(quick):
    ids = np.random.default_rng(0).integers(10, size=20_000)
    model = quick(
        {"label": ids < 8, "id": ids}, categorical="id", embedding="table", l2=1e-6, epochs=8
    )
    assert model.predict([{"id": 99}]) == pytest.approx([0.8], abs=0.1)
    assert model.evaluate({"label": [1, 0, 1, 0], "id": [1, 99, None, 2]})["unseen"] == {
        "id": 1 / 3
    }


def test_a_log_sorted_by_label_trains_as_well(quick, model, log, fresh):
    ordered = quick(log.sort_by("label"), valid=fresh, budget="6KB")
    assert ordered.metrics["auc"] == pytest.approx(model.metrics["auc"], abs=0.005)


def test_weights_and_a_negative_rate_both_restore_the_true_rate(quick):
    random = np.random.default_rng(0)
    ids = random.integers(2, size=100_000)
    labels = random.random(100_000) < np.array([0.02, 0.1])[ids]
    kept = labels | (random.random(100_000) < 0.1)
    rows = {"label": labels[kept], "id": ids[kept]}
    weighted = quick(rows | {"w": np.where(rows["label"], 1, 10)}, weight="w", l2=1e-6)
    for model in (weighted, quick(rows, negative_rate=0.1, l2=1e-6)):
        assert model.predict({"id": [0, 1]}) == pytest.approx([0.02, 0.1], rel=0.1)


def test_a_cross_lets_the_linear_model_learn_a_pair(quick):
    a, b = np.random.default_rng(0).integers(6, size=(2, 4000))
    model = quick({"label": (a + b) % 2, "a": a, "b": b}, model="lr", cross="a:b")
    assert model.predict({"a": [1, 1], "b": [2, 3]}).round().tolist() == [1, 0]


def test_the_hour_of_a_timestamp_is_learned(quick):
    seconds = 1_700_000_000 + np.random.default_rng(0).integers(90 * 86_400, size=6000)
    labels = (seconds // 3600 % 24 < 6) ^ (np.arange(6000) % 20 == 0)
    model = quick({"label": labels, "when": seconds.astype("datetime64[s]")})
    assert model.predict({"when": ["2025-01-01 03:00", "2025-01-01 15:00"]}).round().tolist() == [
        1,
        0,
    ]


def test_embeddings_are_what_the_model_scores_with(quick, log):
    model = quick(log.select(["label", "user", "item"]), model="fm", embedding="table")
    users, items = model.embeddings("user", ["u1", "u2"]), model.embeddings("item", range(60))
    scores = model.predict({"user": ["u1"] * 60 + ["u2"] * 60, "item": [*range(60)] * 2})
    gaps = np.subtract(*np.log(scores / (1 - scores)).reshape(2, 60))
    assert items.shape == (60, 8)
    assert np.corrcoef(gaps, items @ (users[0] - users[1]))[0, 1] > 0.9999


def test_no_rows_give_no_scores(model, fresh):
    assert model.predict([]).shape == model.predict(fresh[:0]).shape == (0,)


def test_python_callers_get_the_same_clear_errors(model, log):
    with pytest.raises(leanrec.OptionError, match=r"'bugdet'\. Did you mean 'budget'"):
        leanrec.train(log, "label", bugdet="1KB")
    with pytest.raises(leanrec.DataError, match="no column 'price'"):
        model.predict(log.drop_columns("price"))
    with pytest.raises(leanrec.DataError, match=r"\[row\]"):
        model.predict({"user": "u1"})
    with pytest.raises(leanrec.DataError, match="limit is 10,000"):
        model.predict([{"user": "u1", "item": 1, "price": 1, "history": [1] * 10_001}])


def test_a_comma_that_training_did_not_explain_is_asked_about(model):
    rows = [{"user": "u1", "item": 1, "history": [], "price": price} for price in ("1,234", 1.234)]
    with pytest.raises(leanrec.DataError, match="--decimal"):
        model.predict(rows[:1])
    assert model.predict(rows[:1], decimal=",") == model.predict(rows[1:])


def test_a_row_of_separators_keeps_its_place_among_the_scores(model, tmp_path):
    (path := tmp_path / "a.csv").write_text("user,item,price,history\nu1,1,2,3\n,,,\n")
    assert len(model.predict(path)) == 2
    path.write_text("label,user,item,price,history\n,u1,1,2,3\n,,,,\n1,,,,\n")
    assert len(model.predict(path)) == 3
