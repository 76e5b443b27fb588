import numpy as np
import pytest

from leanrec import OptionError
from leanrec.backbones import Backbone
from leanrec.nn import LocalEmbedding, Method
from leanrec.nn.method import parse_method
from leanrec.nn.methods.hashed import Hash
from leanrec.testing import check_method


@pytest.mark.parametrize("name", sorted(Method.registry))
def test_conformance(name):
    check_method(name)


def test_the_suite_catches_a_false_claim(monkeypatch):
    monkeypatch.setattr(Hash, "claim", lambda self, site, size: size)
    with pytest.raises(AssertionError, match="more bytes"):
        check_method("hash")


def test_options_are_parsed_and_checked():
    assert parse_method("hash: rows=50, bits=16") == Hash(rows=50, bits=16)
    for text, message in [
        ("hsah", "'hash'"),
        ("hash:row=3", "'rows'"),
        ("hash:bits=7", "8, 16 or 32"),
    ]:
        with pytest.raises(OptionError, match=message):
            parse_method(text)


def test_columns_that_share_a_hashed_table_do_not_share_rows(quick):
    ids = np.random.default_rng(0).integers(20, size=(2, 4000))
    model = quick(
        {"label": ids[0] > ids[1], "a": ids[0], "b": ids[1]}, categorical="a,b", embedding="hash"
    )
    assert model.metrics["auc"] > 0.97


def test_a_table_under_a_budget_keeps_the_most_frequent_ids(quick):
    random = np.random.default_rng(0)
    rows = {"label": random.integers(2, size=30_000), "id": random.zipf(1.2, 30_000) % 9973}
    model = quick(rows, embedding="table", budget=3000, epochs=1)
    assert 2600 < model.nbytes <= 3000
    assert model.evaluate({"label": [0] * 30, "id": range(1, 31)})["unseen"]["id"] == 0
    assert model.pruned[0] > 0.1


SENSELESS = {("residual", "lr")} | {
    ("local", name) for name in ("lr", "fm", "dcn", "autoint", "pnn", "din", "gmf")
}


@pytest.mark.parametrize("method", sorted(Method.registry))
def test_each_method_works_with_each_backbone_or_says_why_not(quick, log, fresh, method):
    rows = log.select(["label", "user", "item", "history"])[:1500]
    for model in sorted(Backbone.registry):
        options = {"model": model, "history": "history:item", "dim": None}
        options |= {
            "valid": fresh,
            "embedding": "dhe:imitate=40,width=16" if method == "dhe" else method,
        }
        if (method, model) in SENSELESS:
            with pytest.raises(OptionError, match="cannot be used here: it"):
                quick(rows, **options)
        else:
            trained = quick(rows, **options, budget="9KB", epochs=2, batch_size=64)
            assert trained.nbytes <= 9000 and trained.metrics["auc"] > 0.62, model


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "din"}, "--history"),
        ({"embedding": "residual", "ignore": "user"}, "--history"),
        ({"model": "gmf"}, "4 fields"),
    ],
)
def test_a_choice_that_does_not_suit_the_data_is_refused(quick, log, options, reason):
    with pytest.raises(OptionError, match=reason):
        quick(log, **options)


@pytest.mark.parametrize(
    "text",
    [
        "dhe:code=gaussian,frequent=40,imitate=0,depth=2",
        "pep:granularity=dimension",
        "residual:aggregate=attention",
        "qr:combine=sum",
        "pq:entries=256,rare_entries=2,bits=16",
    ],
)
def test_variants_conform(text):
    check_method(text)


@pytest.mark.parametrize("rows", [600, 8000])
def test_pep_fills_its_budget_on_small_and_large_logs(quick, log, rows):
    model = quick(log[:rows], embedding="pep", model="fm", dim=32, budget=2500, epochs=None)
    assert 2300 < model.nbytes <= 2500


def test_a_method_per_column(quick, log, fresh, tmp_path):
    (config := tmp_path / "a.toml").write_text(
        '[columns]\nUser = "dhe:depth=1"\nitem = "pep"\nprice = "table"'
    )
    model = quick(log, valid=fresh, config=config, budget="12KB")
    report = model.inspect()
    methods = {name: column["embedding"] for name, column in report["columns"].items()}
    assert methods == {
        "user": "dhe:depth=1",
        "item": "pep",
        "price": "table",
        "history": "adaptive",
    }
    assert sum(report["parts"].values()) == model.nbytes <= 12_000
    result = model.evaluate(fresh)
    assert result["auc"] > 0.85 and "user" not in result["unseen"]


def test_local_starts_from_the_regression_and_reads_numbers_between_buckets(
    monkeypatch, quick, log
):
    starts, warm_start = [], LocalEmbedding.warm_start
    monkeypatch.setattr(
        LocalEmbedding,
        "warm_start",
        lambda self, weights: starts.append(weights.detach().clone()) or warm_start(self, weights),
    )
    model = quick(log, embedding="local", model="mlp", dim=None)
    regression = quick(log, embedding="table", model="lr")
    weights = np.sort(regression.embeddings("user", [f"u{user}" for user in range(60)])[:, 0])
    assert np.abs(np.sort(starts[0][1:61]) - weights).mean() < 0.1 < weights.std()
    scores = model.predict(
        [{"user": "u1", "item": 1, "history": [], "price": 1 + n / 1000} for n in range(5)]
    )
    assert len(set(scores)) == 5


def test_residual_finds_its_graph_in_a_log_with_no_history(quick):
    """Users take items of their own group, and each user and item has few rows."""

    def clubs(rows, seed):
        random = np.random.default_rng(seed)
        user, item = random.integers(600, size=(2, rows))
        labels = random.random(rows) < 0.5
        return {
            "label": labels,
            "user": user,
            "item": np.where(labels, user % 12, item % 12) + item // 12 * 12,
        }

    options = {"valid": clubs(2000, 2), "categorical": "user,item", "model": "fm", "hidden": None}
    plain, related = (
        quick(clubs(4000, 1), **options, embedding=name, epochs=None).metrics["auc"]
        for name in ("table", "residual")
    )
    assert related > max(plain + 0.03, 0.8)
