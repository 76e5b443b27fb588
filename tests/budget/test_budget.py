import numpy as np
import pytest

import leanrec
from leanrec.sizes import parse_size
from leanrec.training.staged import StagedFit


def test_sizes():
    texts = ["40KB", "40 kb", "40KiB", "1.5MB", "2GiB", "40000", 40_000, "8.2k", "12B"]
    assert list(map(parse_size, texts)) == [
        40_000,
        40_000,
        40_960,
        1_500_000,
        2**31,
        40_000,
        40_000,
        8200,
        12,
    ]
    for bad in ("", "-5KB", "4 apples", "1,5KB"):
        with pytest.raises(leanrec.OptionError, match="not a size"):
            parse_size(bad)


@pytest.mark.parametrize("embedding", ["auto", "table", "hash"])
def test_the_smallest_budget_is_named_before_training_and_can_be_met(monkeypatch, log, embedding):
    options = {"embedding": embedding, "epochs": 1, "l2": 1e-3, "quiet": True}
    with monkeypatch.context() as patch:
        patch.delattr(StagedFit, "advance")
        with pytest.raises(leanrec.BudgetError) as refusal:
            leanrec.train(log, "label", budget=100, **options)
        smallest = refusal.value.smallest
        with pytest.raises(leanrec.BudgetError, match=f" {smallest} bytes"):
            leanrec.train(log, "label", budget=smallest - 1, **options)
    assert leanrec.train(log, "label", budget=smallest, **options).nbytes <= smallest


def test_more_bytes_buy_more_quality(quick, log, fresh):
    models = [
        quick(log, valid=fresh, budget=size, dim=None, hidden=None) for size in (750, 1200, 4000)
    ]
    assert [
        model.nbytes <= size for model, size in zip(models, (750, 1200, 4000), strict=True)
    ] == [True] * 3
    aucs = [model.metrics["auc"] for model in models]
    assert aucs[0] < 0.87 < min(aucs[1:])


def test_without_a_budget_the_file_is_small_and_as_good_as_float32(quick, log, fresh):
    plain, packed = (quick(log, valid=fresh, embedding=name) for name in ("table", "auto"))
    assert packed.inspect()["float32_bytes"] == pytest.approx(plain.nbytes, rel=0.02)
    assert packed.nbytes < plain.nbytes / 2.5
    assert packed.metrics["auc"] > plain.metrics["auc"] - 0.005  # and trained otherwise


def test_auto_takes_the_linear_model_only_when_nothing_interacts(log):
    def chosen(data):
        return leanrec.train(data, "label", quiet=True).inspect()["recipe"]["model"]

    def additive(seed):
        random = np.random.default_rng(seed)
        ids, effects = random.integers(300, size=(2, 6000)), random.normal(size=(2, 300))
        logit = effects[0, ids[0]] + effects[1, ids[1]] + random.logistic(size=6000)
        return {"label": logit > 0, "user": ids[0], "item": ids[1]}

    # Now and then, chance alone puts another backbone one standard error ahead.
    assert [chosen(additive(seed)) for seed in range(3)].count("lr") >= 2
    assert chosen(log) in ("deepfm", "wide-deep")


def test_the_accounts_add_up(model):
    report = model.inspect()
    parts = report["parts"]
    assert sum(parts.values()) == model.nbytes and min(parts.values()) >= 0
    assert (
        sum(column["bytes"] for column in report["columns"].values())
        == parts["keys"] + parts["rows"]
    )
    assert report["columns"]["user"]["keys"] > 5 * report["columns"]["item"]["keys"]


def test_columns_that_interact_with_nothing_get_small_vectors():
    random = np.random.default_rng(0)
    ids, traits = random.integers(30, size=(6, 30_000)), random.normal(size=(2, 30))
    logit = 1.5 * traits[0, ids[0]] * traits[1, ids[1]] + random.logistic(size=30_000)
    rows = dict(zip("abcdef", ids.astype(str), strict=True)) | {"label": logit > 0}
    model = leanrec.train(rows, "label", model="fm", l2=1e-3, categorical="a,b,c,d,e,f", quiet=True)
    sizes = [model.embeddings(name, np.arange(30)).std() for name in "abcdef"]
    assert min(sizes[:2]) > 20 * max(sizes[2:])
