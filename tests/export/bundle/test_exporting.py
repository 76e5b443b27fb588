"""What `export --bundle` writes, what it refuses, and what it leaves alone."""

import re
import sys

import numpy as np
import pytest

import leanrec
from leanrec.dataset.events.synthetic import shop_log
from leanrec.export.bundle import writer

pytestmark = pytest.mark.xdist_group("bundles")


def test_the_command_writes_the_same_bundle_over_an_earlier_one(bundles, cli, tmp_path):
    bundles.model("lr").save("m")
    (tmp_path / "out").mkdir()
    for path in bundles.folder("pep", "wasm").iterdir():
        (tmp_path / "out" / path.name).write_bytes(path.read_bytes())
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert cli("export m --bundle out").out == "Saved out.\n"
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert written.pop("notes.txt") == b"mine"
    assert set(written) == {"model.wasm", "model.mjs", "model.d.mts", "package.json"}
    assert written == {one.name: one.read_bytes() for one in bundles.folder("lr", "wasm").iterdir()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--onnx FILE or --bundle DIR"),
        ("--onnx m.onnx --target wasm", "--target is for --bundle"),
        ("--bundle out --target riscv64-linux", "no target 'riscv64-linux'"),
        ("--bundle out --target aarch64-linux-android", "no target"),
        ("--bundle m", "m is a file"),
        ("--bundle m/out", "Cannot make the folder"),
        ("--bundle .", "package.json is no part of a bundle"),
        ("--bundle . --target native", "model.py is no part of a bundle"),
        ("--bundle other", "model.wasm is no part of a bundle"),
    ],
)
def test_a_slip_costs_no_file(bundles, cli, tmp_path, line, message):
    bundles.model("lr").save("m")
    (tmp_path / "other").mkdir()
    for name in ("package.json", "model.py", "other/model.wasm"):
        (tmp_path / name).write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    result = cli(f"export m {line}")
    assert result.code == 2 and message in result.err
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model": "dcn"}, "--model dcn"),
        ({"embedding": "hash"}, "--embedding hash"),
        ({"columns": {"user": "hash"}}, "a method for each column"),
    ],
)
def test_other_models_are_refused_by_name(quick, log, tmp_path, options, named):
    with pytest.raises(leanrec.OptionError, match=f"cannot run {named}"):
        quick(log[:300], epochs=1, **options).export(bundle=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_of_pairs_is_refused_by_name(quick, tmp_path):
    pairs = quick(shop_log(30, 8), None, user="user", item="item", epochs=1)
    with pytest.raises(leanrec.OptionError, match="--model deepfm trained on events"):
        pairs.export(bundle=tmp_path)


def test_it_says_how_to_get_the_linker(bundles, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    for name in ("writer", "targets", "calls"):
        monkeypatch.delitem(sys.modules, f"leanrec.export.bundle.{name}")
        monkeypatch.delattr(f"leanrec.export.bundle.{name}")
    with pytest.raises(leanrec.LeanRecError, match=r"leanrec\[bundle\]"):
        bundles.model("lr").export(bundle=tmp_path)


def test_a_columns_name_stays_text(bundles):
    name = next(iter(bundles.model("everything").roles))
    for target, file in (("wasm", "model.d.mts"), ("native", "model.h")):
        text = (bundles.folder("everything", target) / file).read_text()
        (written,) = re.findall(r'"(a\\u0022[\w \\]*)"', text)
        assert written.encode().decode("unicode_escape") == name


def test_a_large_model_stays_as_small_as_its_file(quick):
    """Keys and weights of many IDs, in which a bit more for each would show."""
    random = np.random.default_rng(0)
    ids = random.integers(2**62, size=(2, 60_000))
    rows = {"label": random.random(60_000) < 0.5, "user": ids[0], "item": ids[1] >> 30}
    options = {"categorical": "user,item", "min_count": 1, "epochs": 1, "batch_size": 4096}
    model = quick(rows, embedding="table:bits=8", dim=4, **options)
    assert model.nbytes > 500_000
    assert len(writer.contents_of(model._file).image) < model.nbytes + 4000
