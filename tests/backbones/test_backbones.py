import numpy as np
import pytest

import leanrec
from leanrec.backbones import Backbone
from leanrec.nn import quantized
from leanrec.ops import bags, distinct, project, rows, stack, sums
from leanrec.training.fused import head


def interacting(count, seed):
    """Only the pair says anything about the label."""
    users, items = np.random.default_rng(seed).integers(20, size=(2, count))
    return {"label": (users + items) % 2, "user": users, "item": items}


@pytest.mark.parametrize("name", sorted(set(Backbone.registry) - {"din"}))
def test_all_but_the_linear_model_learn_a_pure_interaction(quick, name):
    model = quick(interacting(6000, 0), model=name, embedding="table", epochs=10)
    auc = model.evaluate(interacting(2000, 1))["auc"]
    assert auc < 0.55 if name == "lr" else auc > 0.99


def test_the_forms_that_a_gpu_runs_score_and_train_alike(monkeypatch, quick, model, log, fresh):
    fast = model.predict(fresh)
    for module in (bags, distinct, project, rows, stack, head, sums, quantized):
        monkeypatch.setattr(module, "use_kernels", lambda tensor: False)
    in_pytorch = leanrec.Model(model._data, engine="torch")
    np.testing.assert_allclose(in_pytorch.predict(fresh), fast, atol=1e-5)
    plain = quick(log, valid=fresh, budget="6KB")
    assert plain.metrics["auc"] == pytest.approx(model.metrics["auc"], abs=0.005)


def repeats(count, seed):
    random = np.random.default_rng(seed)
    past, items = random.integers(12, size=(count, 6)), random.integers(12, size=count)
    return {"label": (past == items[:, None]).any(1), "past": past.tolist(), "item": items}


def test_din_finds_the_past_item_that_bears_on_the_target(quick):
    options = {"model": "din", "history": "past:item", "embedding": "table", "l2": 1e-5}
    model = quick(repeats(8000, 0), valid=repeats(1000, 1), **options, epochs=12)
    assert model.metrics["auc"] > 0.98
