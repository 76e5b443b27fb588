import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

from leanrec.runtime.explanation import _UNKNOWN


def parts_of(model, rows):
    return model.explain(rows).to_pandas()


def shapley_values(model, rows):
    """By their definition, over every subset of the columns. Each column has one field."""
    engine = model._engine
    examples = engine.examples(model._schema.read(rows))
    count = examples.singles.shape[1]
    values = np.zeros((len(examples), count))
    for known in itertools.product([False, True], repeat=count):
        hidden = examples.changed(np.copy, None)
        hidden.singles[:, ~np.array(known)] = _UNKNOWN
        raw = engine.raw_of_keys(hidden)
        for column, is_known in enumerate(known):
            weight = 1 / (count * math.comb(count - 1, sum(known) - is_known))
            values[:, column] += weight * raw * (1 if is_known else -1)
    return values


@pytest.mark.parametrize("backbone", ["lr", "fm"])
def test_parts_are_exact_for_additive_and_pairwise_models(quick, log, fresh, backbone):
    log, fresh = (one.drop_columns("history") for one in (log, fresh))
    log, fresh = (one.append_column("shop", [np.arange(len(one)) % 3]) for one in (log, fresh))
    model = quick(log, model=backbone, hidden=None, dim=4 if backbone == "fm" else None)
    cells = {name: fresh[name].combine_chunks() for name in fresh.column_names}
    found = parts_of(model, fresh)[list(model.roles)].to_numpy()
    wanted = shapley_values(model, cells)
    assert_allclose(found - found[0], wanted - wanted[0], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "din", "history": "history:item", "group": "user"},
        {"cross": "user:item", "counter": "user:item"},
    ],
    ids=["deepfm", "din", "crosses"],
)
def test_parts_add_up_and_depend_on_no_other_row(quick, log, fresh, options):
    model = quick(log, **options)
    parts = parts_of(model, fresh)
    assert list(parts) == ["baseline", "user", "item", "price", "history"]
    assert_allclose(parts.sum(axis=1), logit(model.predict(fresh)), atol=1e-4)
    assert_allclose(parts_of(model, fresh[7:8]), parts[7:8], atol=1e-4)
    assert parts["baseline"].nunique() == 1 and parts.iloc[:, 1:].mean().abs().max() < 0.2
    assert np.corrcoef(parts["price"], np.log(fresh["price"]))[0, 1] > 0.8


def test_importance_is_printed_and_follows_the_planted_effects(cli, log):
    log.to_pandas().drop(columns="history").assign(shop=np.arange(len(log)) % 5).to_csv(
        "log.csv", index=False
    )
    done = cli("train log.csv --label label --model fm --dim 4 --l2 1e-3 --out model")
    importance = json.loads(cli("inspect model --json").out)["importance"]
    assert list(importance)[2:] == ["price", "shop"] and importance["shop"] < 0.06
    assert sum(importance.values()) == pytest.approx(1)
    assert f"price {importance['price']:.0%}" in done.out and "leak" not in done.err
    header = cli("explain model log.csv --keep label,user").out.splitlines()[0]
    assert header == "label,user_value,baseline,user,item,price,shop"


@pytest.mark.parametrize("kind", ["number", "class", "click"])
def test_a_column_that_explains_nearly_everything_is_named(quick, log, caplog, kind):
    random = np.random.default_rng(0)
    hidden = random.normal(size=len(log)) + 0.3 * np.log(log["price"])
    labels = {
        "number": hidden,
        "class": np.take(list("abc"), np.digitize(hidden, [-0.5, 0.5])),
        "click": hidden > 0,
    }
    rows = log.to_pandas().assign(
        label=labels[kind], after=hidden + random.normal(0, 0.4, len(log))
    )
    quick(pd.DataFrame(rows))
    assert "Column 'after' is a likely leak" in caplog.text
