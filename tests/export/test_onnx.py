import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.backbones import Backbone
from leanrec.nn import Method
from leanrec.ops.threads import threads

EDGES = [2**63 - 1, 2**63 - 2, -(2**63) + 2, 2**63, 2**48, -(2**48), -1, "007"]
# Exporting takes seconds, so a model has a method in each column.
METHODS = {
    "user": "dhe:imitate=0,width=4,depth=2,frequent=20,code=gaussian",
    "item": "residual",
    "price": "pep",
    "at": "qr",
    "edge": "hashemb",
    "a": "hybrid:bits=16",
    "b": "bloom",
    "c": "hash",
    "d": "magnitude:bits=32",
    "e": "table",
    "f": "darts",
    "g": "pq:frequent=0.3,groups=3",
    "h": "robe",
    "i": "tt:rank=3",
}
MODELS = {
    "adaptive": {"cross": "user:price", "counter": "user:item,edge:at:price"},
    "mixed": {"columns": METHODS, "model": "din", "history": "history:item", "budget": "30KB"},
    "local": {"embedding": "local", "model": "wide-deep", "dim": None},
}


def widened(rows):
    steps = np.arange(len(rows))
    extra = {
        "at": pa.array(np.datetime64("1969-11-01", "s") + steps * 7777 % 10**7),
        "edge": [str(EDGES[step % 8]) for step in steps],
        **{name: steps % (5 + at) for at, name in enumerate("abcdefghi")},
    }
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | extra)


@pytest.fixture(scope="module")
def rows(fresh):
    rows = widened(fresh[:1000]).to_pylist()
    for at, key in enumerate([*EDGES, None, "never seen"]):
        rows[at] |= {"user": key, "item": key, "edge": key, "history": [key, 3] * (at % 3)}
    rows[0] |= {"price": None, "at": None, "history": None}
    rows[1]["price"], rows[2]["price"] = float("inf"), -1e300
    return rows


def check(model, path, rows):
    model.export(path)
    exported, wanted = leanrec.load(path), model.predict(rows)
    assert exported.nbytes <= 2 * model.nbytes + 64_000
    np.testing.assert_allclose(exported.predict(rows), wanted, atol=1e-5)
    np.testing.assert_allclose(
        [exported.predict([row])[0] for row in rows[:12]], wanted[:12], atol=1e-5
    )
    return exported


@pytest.mark.parametrize("name", MODELS)
def test_an_export_scores_as_its_model_does(quick, log, rows, tmp_path, name):
    model = quick(widened(log[:3000]), **{"budget": "20KB", "epochs": 2} | MODELS[name])
    exported = check(model, tmp_path / "a.onnx", rows)
    assert exported.evaluate(rows)["auc"] == pytest.approx(model.evaluate(rows)["auc"], abs=1e-4)


def test_every_method_is_among_those():
    used = {text.partition(":")[0] for text in (*METHODS.values(), "adaptive", "local")}
    assert used >= {
        name for name, method in Method.registry.items() if method.__module__.startswith("leanrec.")
    }


@pytest.mark.parametrize(
    "name", sorted(set(Backbone.registry) - {"deepfm", "din", "wide-deep", "gmf", "mlp", "fm"})
)
def test_backbones_export(quick, log, fresh, tmp_path, name):
    model = quick(log[:500], model=name, embedding="hash", ignore="price", epochs=1)
    check(model, tmp_path / "a.onnx", fresh[:50].to_pylist())


def test_a_model_of_events_keeps_its_side_features(quick, log, tmp_path):
    items = {"item": range(70), "kinds": [[n % 4, 4 + n % 3][: n % 3] for n in range(70)]}
    model = quick(log[:800], None, user="user", item="item", items=items, model="gmf", epochs=1)
    check(model, tmp_path / "a.onnx", [{"user": f"u{n}", "item": n} for n in range(80)])


def test_the_file_is_plain_onnx_and_scores_without_pytorch(cli, quick, tmp_path):
    random = np.random.default_rng(0)
    ids = random.integers(60_000, size=150_000)
    rows = {
        "label": random.random(len(ids)) < 0.2 + ids % 3 / 4,
        "id": ids,
        "price": random.random(len(ids)),
    }
    model = quick(
        rows,
        model="fm",
        dim=4,
        epochs=1,
        l2=1e-6,
        embedding="adaptive:tolerance=1e-7",
        budget="100KB",
        categorical="id",
        out="m",
    )
    assert cli("export m --onnx a.onnx").code == 0
    data = (tmp_path / "a.onnx").read_bytes()
    assert model.nbytes > 90_000 and len(data) < 2 * model.nbytes and b"site-packages" not in data
    onnx.checker.check_model(onnx.load_from_string(data))
    feed = {"id": ids[:9], "price": rows["price"][:9]}
    (scores,) = onnxruntime.InferenceSession(data).run(["score"], feed)
    np.testing.assert_allclose(scores, model.predict(feed), atol=1e-5)

    (tmp_path / "a.csv").write_text(
        f"ID;Price\n{ids[0]};{str(feed['price'][0]).replace('.', ',')}\n"
    )
    program = "import leanrec, sys; scores = leanrec.load('a.onnx').predict('a.csv').tolist()\n"
    program += "print([*scores, int('torch' in sys.modules)])"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert found == [pytest.approx(scores[0], abs=1e-6), 0]

    assert "only scores" in cli("inspect a.onnx").err
    (tmp_path / "a.onnx").write_bytes(data[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    assert "damaged" in cli("predict a.onnx a.csv").err


@pytest.mark.parametrize(
    ("module", "line", "name"),
    [
        ("onnxscript", "export m --onnx a.onnx", "onnx"),
        ("uvicorn", "serve m", "serve"),
        ("jinja2", "compare m --label y --budgets 9KB --out a.html", "report"),
    ],
)
def test_a_missing_extra_is_named(cli, model, monkeypatch, module, line, name):
    model.save("m")
    monkeypatch.setitem(sys.modules, module, None)
    for own in ("export.onnx.writer", "serving.server", "pages.comparison", "pages.rendering"):
        monkeypatch.delitem(sys.modules, f"leanrec.{own}", raising=False)
    assert (result := cli(line)).code == 2 and f"pip install 'leanrec[{name}]'" in result.err


def test_an_export_keeps_to_the_threads_that_are_set(model, fresh, cli, monkeypatch):
    counts, start = [], onnxruntime.InferenceSession.__init__

    def counting(session, data, settings, providers):
        counts.append(settings.intra_op_num_threads)
        start(session, data, settings, providers)

    model.export("a.onnx")
    pq.write_table(fresh[:10], "rows.parquet")
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", counting)
    with threads(5):
        leanrec.load("a.onnx")
    monkeypatch.delitem(sys.modules, "torch")  # the command does not import it for an export
    assert cli("predict a.onnx rows.parquet --threads 3").code == 0
    assert counts == [5, 3]
