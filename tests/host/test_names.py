"""No class takes over the name under which files know another, and private calls stay put."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import leanrec
from leanrec import nn
from leanrec.backbones import Backbone
from leanrec.storage.packed import PackedRows

OWN_LAYER = "from leanrec.nn import Layer\nclass Mine(Layer): version = {}\n"


@pytest.fixture(autouse=True)
def forget_new_classes(monkeypatch):
    for parent, name in ((nn.Layer, "kinds"), (nn.Method, "registry"), (Backbone, "registry")):
        monkeypatch.setattr(parent, name, dict(getattr(parent, name)))


def test_a_layer_may_share_a_name_with_ours_and_files_tell_them_apart(quick, log, fresh, tmp_path):
    ours = quick(log[:3000], embedding="table", out=tmp_path / "ours").predict(fresh)

    class TableEmbedding(nn.TableEmbedding):
        def lookup(self, ids):
            return -super().lookup(ids)

    class Negated(nn.Method.registry["table"]):
        name = "negated"

        def create(self, site, size):
            index = site.index(size)
            return nn.Embedder(index, TableEmbedding(index.rows, site.width), 32)

    quick(log[:3000], embedding="negated", out=tmp_path / "own")
    assert np.array_equal(leanrec.load(tmp_path / "ours").predict(fresh), ours)
    assert np.corrcoef(leanrec.load(tmp_path / "own").predict(fresh), ours)[0, 1] > 0.8


@pytest.mark.parametrize(
    "definition",
    [
        "class Mine(Backbone, name='fm'): pass",
        "class Mine(Method): name = 'table'",
        "class Mine(PackedRows, kind='uniform'): pass",
    ],
)
def test_a_name_of_ours_is_refused(definition):
    names = {"Backbone": Backbone, "PackedRows": PackedRows, "Method": nn.Method}
    with pytest.raises(leanrec.OptionError, match="already defined in leanrec"):
        exec(definition, names | {"__name__": "__main__"})


def test_a_class_can_be_defined_again_but_not_by_another_module(tmp_path, monkeypatch):
    for version in (1, 2):
        exec(OWN_LAYER.format(version), {"__name__": "__main__"})
        assert nn.Layer.kinds["Mine"].version == version
    for version in (3, 4):
        (tmp_path / f"own_layers_{version}.py").write_text(OWN_LAYER.format(version))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.reload(importlib.import_module("own_layers_3"))
    with pytest.raises(leanrec.OptionError, match="already defined in own_layers_3"):
        importlib.import_module("own_layers_4")
    assert nn.Layer.kinds["Mine"] is module.Mine


@pytest.mark.parametrize(
    ("private", "homes"),
    [
        (
            r"\btorch(\.\w+)*\._[a-zA-Z]|\._(modules|buffers|parameters|forward_)",
            {"torch_internals.py"},
        ),
        (
            r"\bnumba\.(core|np|cpython)\b|get_compile_result|\b_nrt\b",
            {"numba_internals.py", "pipelines.py"},
        ),
    ],
)
def test_private_calls_are_in_their_own_files(private, homes):
    files = Path(leanrec.__file__).parent.rglob("*.py")
    assert {path.name for path in files if re.search(private, path.read_text("utf-8"))} == homes
