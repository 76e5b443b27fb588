"""Training and scoring on two threads give what one thread gives, but for rounding."""

import numpy as np
import pytest

from leanrec.ops import hardware
from leanrec.ops.threads import threads

RECIPES = {
    "table": {"model": "deepfm"},
    "pep": {"model": "fm", "hidden": None},
    "hashemb": {"model": "dcn"},
    "residual": {"model": "din", "history": "history:item"},
    "dhe:hashes=32,width=16,depth=2,imitate=0": {"model": "mlp"},
}


@pytest.mark.parametrize("embedding", RECIPES)
def test_a_model_does_not_depend_on_its_threads(
    quick, log, fresh, monkeypatch, two_threads, embedding
):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)  # its rounding is coarse
    options = {"embedding": embedding, "valid": fresh, "epochs": 1, "batch_size": 1024}
    options |= RECIPES[embedding]
    with threads(1):
        alone = quick(log, **options)
        wanted = alone.predict(log)
    np.testing.assert_allclose(alone.predict(log), wanted, atol=1e-6)
    np.testing.assert_allclose(quick(log, **options).predict(log), wanted, atol=2e-3)
