"""Tables whose copies are paged. The limits are made tiny, so that a small table is one."""

import gc
import os
import pickle
import sys
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import leanrec
from leanrec.dataset.memory import Allowance
from leanrec.host import paging
from leanrec.nn import tiers
from leanrec.nn.methods import adaptive
from leanrec.nn.methods.gained import GainedTable
from leanrec.pipeline import saving
from leanrec.storage.tiered import TieredRows
from leanrec.training.checkpoint import stages
from leanrec.training.trainer import Trainer


@pytest.fixture
def cramp(monkeypatch):
    """From its call, memory holds 20 IDs unless they are paged. It gives the paged shapes."""

    def cramp():
        shapes = []
        mapped = paging.mapped
        monkeypatch.setattr(Allowance, "ids", lambda *_: 20)
        monkeypatch.setattr(paging, "_LEAST_BYTES", 500)
        monkeypatch.setattr(paging, "_BLOCK_BYTES", 1000)
        monkeypatch.setattr(stages, "_PAGED_BYTES", 1000)
        monkeypatch.setattr(paging, "mapped", lambda *how: shapes.append(how[0]) or mapped(*how))
        return shapes

    return cramp


@pytest.fixture(scope="module")
def dense_log(log):
    """No ID is too rare for a row, so as many are admitted with paging as without."""
    rows = log[:3000].to_pydict()
    random = np.random.default_rng(0)
    users = [f"u{user}" for user in random.permutation(np.arange(3000) % 150)]
    return {"label": rows["label"], "user": users, "item": rows["item"], "price": rows["price"]}


@pytest.mark.parametrize(
    "options",
    [
        {"embedding": "table", "epochs": None},
        {"embedding": "table", "budget": "5KB", "model": "dcn"},
        {"embedding": "adaptive", "budget": "5KB"},
    ],
    ids=["table", "budget", "adaptive"],
)
def test_paging_changes_no_byte_of_a_model_or_of_its_update(
    cramp, quick, dense_log, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(saving, "LONG_LOG", 1000)

    def files(state):
        model = quick(dense_log, **options, checkpoint=state, min_count=1)
        new = {name: cells[:1000] for name, cells in dense_log.items()}
        return model._data, leanrec.update(state, new, quiet=True)._data

    wanted = files(tmp_path / "held")
    shapes = cramp()
    assert files(tmp_path / "paged") == wanted
    assert any(shape[1:] in ((8,), (9,)) for shape in shapes) and not paging.is_on()


def test_a_paged_run_resumes_to_the_same_file(cramp, quick, log, tmp_path, monkeypatch):
    cramp()
    options = {"budget": "6KB", "batch_size": 100, "epochs": 2}
    wanted = quick(log[:3000], **options, checkpoint=tmp_path / "whole")._data
    steps = iter(range(1, 10**6))

    def step(self, batch, lr_scale, step=Trainer.step):
        if next(steps) in (40, 100):
            raise KeyboardInterrupt
        step(self, batch, lr_scale)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(stages.StageCache, "due", True)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            quick(log[:3000], **options, checkpoint=tmp_path / "broken")
    for _ in range(2):  # the second finds the run finished
        assert quick(log[:3000], **options, checkpoint=tmp_path / "broken")._data == wanted


def test_a_paged_model_is_as_good_and_saves_and_pickles(cramp, quick, model, log, fresh, tmp_path):
    cramp()
    paged = quick(log, valid=fresh, budget="6KB", out=tmp_path / "model")
    assert paged.nbytes <= 6000 and paged.metrics["auc"] > model.metrics["auc"] - 0.003
    for copy in (leanrec.load(tmp_path / "model"), pickle.loads(pickle.dumps(paged))):
        assert np.array_equal(copy.predict(fresh), paged.predict(fresh))


def test_a_search_lets_go_of_the_tables_that_lose(log, monkeypatch):
    tables = weakref.WeakSet()
    held = []

    def create(self, *arguments, create=GainedTable.__init__):
        create(self, *arguments)
        tables.add(self.table)
        held.append(len(tables))

    monkeypatch.setattr(GainedTable, "__init__", create)
    gc.disable()
    try:
        leanrec.train(log[:2000], "label", epochs=2, quiet=True)
    finally:
        gc.enable()
    assert len(held) > 6 and max(held) <= 4


def test_a_method_that_cannot_page_leaves_ids_out_and_says_so(cramp, quick, log, capsys):
    shapes = cramp()
    quick(log[:2000], embedding="magnitude", epochs=1, quiet=False)
    assert "IDs do not fit in --memory" in capsys.readouterr().err and not shapes


@pytest.mark.parametrize("budget", [20_000, 150_000])
def test_rounding_from_a_sample_does_as_little_damage(budget, monkeypatch):
    random = np.random.default_rng(0)
    weights = random.pareto(1.0, 20_000).astype("f4") + 1
    values = (random.normal(size=(20_000, 8)) @ random.normal(size=(8, 8))).astype("f4")
    keys = random.integers(2**62, size=19_999)
    table = tiers.Table(values, weights, np.eye(8, dtype="f4"), keys, True)

    def damage():
        index, groups = adaptive.packed_within([table], budget, 1e-3)
        assert (
            0.97 * budget < adaptive.section.size(adaptive.size_template(index, groups)) <= budget
        )
        rows = TieredRows.pack(groups).read(np.r_[0, index.find_in(0, keys)])
        return weights @ np.square(rows - values).sum(1)

    whole = damage()
    monkeypatch.setattr(tiers, "SAMPLED_ROWS", 3000)
    monkeypatch.setattr(paging, "_LEAST_BYTES", 500)
    monkeypatch.setattr(paging, "_BLOCK_BYTES", 50_000)
    with paging.scope():
        paging.turn_on()
        table = replace(table, values=paging.stored(values))
        assert damage() < 1.05 * whole


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_pass_in_blocks_keeps_little_in_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    array = paging.mapped((2**20, 16), np.float32)
    for block in paging.blocks(array):
        array[block] = block.start
        assert resident() - before < array.nbytes / 2
    assert array[-1, 0] == block.start > 0
    array.sum()
    assert resident() - before > array.nbytes / 2


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda prefix: Path("/dev/full").open("r+b", 0))  # noqa: SIM115
    with pytest.raises(OSError, match="set TMPDIR"):
        paging.mapped((1000,), np.float32)
