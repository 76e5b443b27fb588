"""The kernels alone give what PyTorch gives, for a batch and for a few plain rows alike."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leanrec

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


def in_pytorch(model):
    """The same model, with its head in PyTorch too."""
    twin = leanrec.Model(model._data, engine="torch")
    twin._engine.network.kernel_head = None
    return twin


MODELS = {
    "lr": {"model": "lr", "hidden": None, "dim": None},
    "fm": {"model": "fm", "embedding": "pep:density=0.5,bits=16"},
    "mlp": {"model": "mlp", "hidden": "9", "embedding": "magnitude:density=0.5,bits=8"},
    "wide-deep": {"model": "wide-deep", "hidden": "20,130,65", "embedding": "table:bits=16"},
    "deepfm": {"hidden": "70,3", "embedding": "table:bits=8"},
    "pnn": {"model": "pnn", "hidden": "70,3", "embedding": "residual", "cross": "user:item"},
    "darts": {"model": "fm", "embedding": "darts:bits=8"},
    "pq": {"embedding": "pq"},
    "dhe": {"embedding": "dhe:width=20,hashes=33,depth=2,code=gaussian,frequent=30,imitate=20"},
    "local": {"model": "wide-deep", "embedding": "local", "dim": None, "hidden": "70"},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_equal_pytorch_and_ignore_the_batch(quick, log, fresh, name):
    options = {"dim": 19, "history": "history:item", "epochs": 2, "valid": fresh} | MODELS[name]
    trained = quick(log[:1500], **options)
    assert trained.inspect()["engine"] == "kernel"
    counts = np.zeros((3, 2, len(trained.fields)), np.int64, order="F")  # each has strides
    whole = trained.predict(fresh)
    few = trained.predict(fresh[:99].to_pylist(), unseen=counts[0])
    trained.predict(fresh[:99], unseen=counts[1])
    twin = in_pytorch(trained)
    twin.predict(fresh[:99], unseen=counts[2])
    assert (counts == counts[0]).all() and counts[0, 1, 0] == 99
    np.testing.assert_array_equal(few, whole[:99])
    np.testing.assert_allclose(twin.predict(fresh), whole, atol=1e-5)
    vectors = (one.embeddings("item", range(70)) for one in (twin, trained))
    np.testing.assert_allclose(*vectors, atol=1e-6)
    assert twin.inspect()["engine"] == "torch" and whole.std() > 0.001


@pytest.mark.parametrize("embedding", ["auto", "dhe:width=20,hashes=31,depth=2,imitate=0"])
def test_the_kernels_recommend_with_side_features_as_pytorch_does(quick, log, embedding):
    items = {"item": range(70), "kinds": [[n % 4, 4 + n % 3][: n % 3] for n in range(70)]}
    options = {"items": items, "model": "fm", "epochs": 2, "embedding": embedding}
    model = quick(log[:900], None, user="user", item="item", **options)
    assert model.inspect()["engine"] == "kernel"
    wanted = in_pytorch(model).recommend(["u1", "u2"], k=70)
    found = model.recommend(["u1", "u2"], k=70)
    assert [row["score"] for row in found] == pytest.approx([r["score"] for r in wanted], abs=1e-5)


WITHOUT_PYTORCH = """
import sys, leanrec
from leanrec.cli import main
for path in sys.argv[1:]:
    model = leanrec.load(path)
    model.predict([dict.fromkeys(model.roles, "1")] * 600)
    for line in ("predict {} rows.parquet", "evaluate {} rows.parquet", "inspect {}"):
        sys.argv = ["leanrec", *line.format(path).split()]
        try:
            main()
        except SystemExit as stop:
            assert not stop.code
import leanrec.serving.server
print(sorted({"torch", "leanrec.training", "leanrec.nn", "leanrec.dataset"} & set(sys.modules)))
"""


def test_scoring_imports_neither_pytorch_nor_training(quick, model, log, fresh, tmp_path):
    pq.write_table(fresh, tmp_path / "rows.parquet")
    model.save(tmp_path / "adaptive")
    for name in ("fm", "pnn", "local"):
        options = {"history": "history:item", "epochs": 1, "valid": fresh} | MODELS[name]
        quick(log[:500], **options, out=tmp_path / name)
    line = [sys.executable, "-c", WITHOUT_PYTORCH, "adaptive", "fm", "pnn", "local"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("\n[]\n"), done.stderr


def test_other_models_take_pytorch(quick, log):
    for options in ({"model": "dcn"}, {"embedding": "hash"}):
        assert quick(log[:500], epochs=1, **options).inspect()["engine"] == "torch"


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


def test_a_score_is_the_same_when_more_rows_recur_than_products_are_kept(quick):
    random = np.random.default_rng(0)
    ids = {f"{name}_id": random.integers(700, size=10_001) for name in "abcdef"}
    rows = ids | {"label": random.random(10_001) < 0.5}
    model = quick(rows, embedding="table", dim=3, hidden="1024,5", epochs=1, l2=0)
    together = model.predict(ids)
    apart = ({name: own[at : at + 50] for name, own in ids.items()} for at in range(0, 10_001, 50))
    np.testing.assert_array_equal(together, np.concatenate(list(map(model.predict, apart))))
    np.testing.assert_allclose(together, in_pytorch(model).predict(ids), atol=1e-5)
