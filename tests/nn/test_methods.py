import numpy as np
import pytest

from leanrec import OptionError
from leanrec.nn import Method
from leanrec.nn.hashed import Hash
from leanrec.nn.method import parse_method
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
    assert model.evaluate(rows)["unseen"]["id"] > 0.1
