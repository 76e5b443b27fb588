"""Plain rows take a path of their own, which must give what a table of them gives."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leanrec
from leanrec.backbones import Backbone, Shape
from leanrec.backbones.fields import Fields
from leanrec.backbones.fused import fuse
from leanrec.features.examples import Layout
from leanrec.kernels.forward.head import some_logits

CELLS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-5, 70),
    st.integers(),
    st.floats(),
    st.sampled_from(
        ["u1", "7", "7.0", "007", "", " ", "TRUE", "1e+20", "1,5", "a\x1fb", "\x1e", "2|3", "NA"]
    ),
    st.text(max_size=4),
)
ROWS = st.fixed_dictionaries(
    {"user": CELLS, "item": CELLS, "price": CELLS, "history": st.lists(CELLS, max_size=3) | CELLS}
)


def outcome(model, rows, **options):
    try:
        return model.predict(rows, **options).tolist()
    except leanrec.DataError as error:
        return str(error)


@pytest.fixture(scope="module")
def crossed(quick, log, fresh):
    return quick(
        log,
        cross="item:price",
        counter="user:item",
        history="history:item",
        valid=fresh,
        hidden="70,20",
    )


@given(
    st.lists(
        ROWS | st.just({"user": "u2", "item": 5, "price": 0.5, "history": [1, 1]}),
        min_size=1,
        max_size=2,
    )
)
def test_any_cells_give_the_same_scores_or_the_same_error(crossed, rows):
    assert outcome(crossed, rows) == outcome(crossed, rows, sep=",")


@pytest.mark.parametrize("model", ["lr", "fm", "mlp", "wide-deep", "deepfm", "pnn"])
def test_the_fused_head_equals_the_backbone_and_ignores_the_batch(quick, log, fresh, model):
    hidden = {"mlp": "9", "wide-deep": "20,130,65"}.get(model, "70,3")
    shape = {"model": model, "dim": 19, "hidden": hidden, "history": "history:item"}
    trained = quick(log[:1500], **shape, valid=fresh, embedding="table", epochs=1)
    rows, counts = fresh.to_pylist(), np.zeros((2, 2, 4), np.int64)
    whole, few = trained.predict(fresh), trained.predict(rows[:99], unseen=counts[0])
    trained.predict(fresh[:99], unseen=counts[1])
    assert np.array_equal(*counts) and counts[0, 1, 0] == 99
    assert (trained._quick[0] is None) == (model == "pnn")
    np.testing.assert_allclose(few, whole[:99], atol=1e-6 * (model == "pnn"), rtol=0)
    trained._network.fused = None
    np.testing.assert_allclose(trained.predict(fresh), whole, atol=1e-5)


def test_threads_can_share_a_model(model, fresh):
    parts = [fresh[at : at + size] for at in range(0, 800, 20) for size in (1, 600)]
    parts += [part.to_pylist() for part in parts]
    wanted = list(map(model.predict, parts))
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(model.predict, parts), wanted))


def test_the_example_scores_on_ray(model, fresh, tmp_path):
    model.save(tmp_path / "model")
    pq.write_table(fresh, tmp_path / "rows.parquet")
    script = Path(__file__).parents[2] / "examples" / "ray_scoring.py"
    local = {
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Without a description of its cluster, Ray asks the clouds' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local["HOME"] = str(tmp_path)
    line = [sys.executable, script, *(tmp_path / name for name in ("model", "rows.parquet", "out"))]
    subprocess.run(line, env=os.environ | local, check=True, capture_output=True)
    scored = pq.read_table(tmp_path / "out")
    assert len(scored) == len(fresh) and np.array_equal(scored["score"], model.predict(scored))


def test_a_score_is_the_same_when_more_rows_recur_than_products_are_kept():
    torch.manual_seed(0)
    fields, rows, layout = 6, 700, Layout(tuple(range(6)), (False,) * 6)
    backbone = Backbone.registry["deepfm"](Shape(layout, 3, (1024, 5)))
    matrix, starts = torch.randn(fields * rows, 4), np.arange(fields + 1) * rows
    index = (torch.randint(rows, (fields, 5001)) + torch.from_numpy(starts[:-1, None])).int()
    wanted = backbone(Fields(matrix, index, np.arange(fields), starts, 3, {}))
    fused, (together, alone) = fuse(backbone, 1, 0), np.empty((2, 5001), np.float32)
    some_logits(matrix.numpy(), index.numpy(), *fused, 0, together)
    for at in range(0, 5001, 3):
        some_logits(matrix.numpy(), index.numpy(), *fused, at, alone[at : at + 3])
    np.testing.assert_array_equal(together, alone)
    np.testing.assert_allclose(together, wanted.detach(), atol=1e-4)
