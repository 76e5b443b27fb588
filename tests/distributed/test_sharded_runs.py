"""Whole runs whose ranks shard the table and the vocabulary."""

import os
import shutil
import signal
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.dataset.memory import Allowance
from leanrec.distributed import placement
from leanrec.distributed.group import SINGLE
from leanrec.host import paging
from leanrec.nn import curvature, sharded_allocation
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read
from leanrec.training.checkpoint.stages import StageCache, read_state
from leanrec.training.trainer import Trainer

RUN = {"quiet": True, "threads": 1, "distributed": True}
OPTIONS = {"model": "fm", "dim": 4, "l2": 3e-4, "lr": 0.02, "batch_size": 400, "epochs": 3} | RUN


def shop_rows(rows, seed, shops=range(1500)):
    """Many shops of a few rows each, which decide most of the label."""
    random = np.random.default_rng(seed)
    shop = np.sort(random.choice(shops, rows))
    kind = random.integers(8, size=rows)
    logit = 4 * np.sin(shop * 1.7) + np.cos(kind)
    label = random.random(rows) < 1 / (1 + np.exp(-logit))
    return pa.table({"label": label, "shop": [f"s{one}" for one in shop], "kind": kind})


FRESH = shop_rows(4000, 1)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Three uneven files, each with shops of its own. Rows travel in many blocks, and are paged."""
    for module in (curvature, sharded_allocation):
        monkeypatch.setattr(module, "SAMPLED_ROWS", 600)
    monkeypatch.setattr(placement, "_BLOCK", 400)
    monkeypatch.setattr(placement, "_PAGED_BYTES", 5000)
    (folder := tmp_path / "rows").mkdir()
    log = shop_rows(8000, 0)
    for name, part in enumerate([log[:4500], log[4500:4520], log[4520:]]):
        pq.write_table(part, folder / f"{name}.parquet")
    return folder


def auc(model, rows=FRESH):
    return model.evaluate(rows)["auc"]


def counted(dataset):
    keys, counts = dataset.vocabulary.entries()[0]
    return dict(zip(keys.tolist(), counts.tolist(), strict=True))


def test_a_rank_knows_a_part_of_the_vocabulary_with_the_counts_of_all(on_ranks, rows):
    options = TrainOptions.parse(label="label", valid=FRESH[::100])
    whole = read(rows, options, SINGLE)

    def work(world):
        dataset = read(rows, options, world, sharded=True)
        valid = dataset.valid.translate(dataset.vocabulary.keys).singles
        return counted(dataset), dataset.owned.entries()[0][0], np.sort(valid, 0)

    known, owned, valid = zip(*on_ranks(3, work), strict=True)
    wanted = counted(whole)
    assert sorted(np.concatenate(owned)) == sorted(wanted)
    assert all(own.items() <= wanted.items() for own in known)
    assert len(known[1]) < 0.4 * len(wanted) and max(map(len, known)) < 0.8 * len(wanted)
    assert (valid == np.sort(whole.valid.translate(whole.vocabulary.keys).singles, 0)).all()


def test_ranks_admit_more_ids_than_one_could_and_agree_on_which(on_ranks, rows, monkeypatch):
    monkeypatch.setattr(Allowance, "ids", lambda *_: 700)
    options = TrainOptions.parse(label="label", valid=FRESH[::400])

    def work(world):
        dataset = read(rows, options, world, sharded=True)
        return counted(dataset), dataset.owned.entries()[0][0].tolist()

    known, owned = zip(*on_ranks(3, work), strict=True)
    admitted = Counter(key for own in owned for key in own)
    assert 900 < len(admitted) < 1200 and max(map(len, known)) < 750
    assert all(own.keys() <= admitted.keys() for own in known)


@pytest.mark.parametrize(
    "options",
    [{"embedding": "table"}, {"embedding": "table", "budget": "7KB"}, {"budget": "4KB"}],
    ids=["table", "cut", "adaptive"],
)
def test_shards_are_packed_and_updated_as_well_as_one_table(on_ranks, rows, tmp_path, options):
    new = shop_rows(3000, 2, range(1300, 1800))
    later = shop_rows(4000, 3, range(1800))

    def train(state):
        return leanrec.train(rows, "label", **OPTIONS, **options, checkpoint=tmp_path / state)

    def update(state):
        return leanrec.update(tmp_path / state, new, **RUN)

    alone = train("alone"), update("alone")
    first, other = on_ranks(2, lambda _: train("together"))
    assert other._data == first._data
    second, _ = on_ranks(2, lambda _: update("together"))
    assert first.nbytes == pytest.approx(alone[0].nbytes, rel=0.04)
    assert auc(first) == pytest.approx(auc(alone[0]), abs=0.015)
    assert auc(second, later) == pytest.approx(auc(alone[1], later), abs=0.015)
    assert update("together")._data == second._data  # it knows those rows on any number of ranks


def test_a_killed_run_goes_on_with_any_number_of_ranks(on_ranks, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(StageCache, "due", True)
    monkeypatch.setattr(Allowance, "ids", lambda *_: 20)
    monkeypatch.setattr(paging, "_LEAST_BYTES", 5000)
    options = OPTIONS | {"embedding": "table", "budget": "7KB", "epochs": 2}

    def train(state, killed_at=0):
        """The model, and the steps that it took."""

        def work(world):
            taken = []

            def step(self, batch, lr_scale, step=Trainer.step):
                taken.append(lr_scale)
                if len(taken) == killed_at and world.rank == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                step(self, batch, lr_scale)

            monkeypatch.setattr(Trainer, "step", step)
            return leanrec.train(rows, "label", **options, checkpoint=tmp_path / state), len(taken)

        return work

    unbroken, steps = on_ranks(2, train("unbroken"))[0]
    for ranks, killed_at in ((2, 20), (3, 1), (1, 1)):  # each writes the state after 16 steps
        with pytest.raises(ChildProcessError, match="-9"):
            on_ranks(ranks, train("state", killed_at))
        (stage,) = (tmp_path / "state").glob("stage-*.npz")
        assert read_state(stage)["notes"].items() >= {"shards": ranks, "done": 16}.items()
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    assert on_ranks(2, train("state"))[0][0]._data == unbroken._data
    model, left = on_ranks(3, train("copy"))[0]
    assert left == steps - 16 and auc(model) == pytest.approx(auc(unbroken), abs=0.015)


def test_other_ranks_hold_out_and_score_the_same_rows(on_ranks, rows, monkeypatch):
    monkeypatch.setattr(Allowance, "of", lambda _: Allowance(60_000, 10**9))
    options = TrainOptions.parse(label="label", checkpoint="unused")

    def work(world, split=None):
        dataset = read(rows, options, world, sharded=True, keeps_split=True, split=split)
        keys = dataset.vocabulary.keys
        held = [part.translate(keys).singles for part in dataset.held_out.examples]
        lists = world.joined(held), dataset.valid.translate(keys).singles
        return dataset.split, *(Counter(map(tuple, own.tolist())) for own in lists)

    split, held, valid = on_ranks(2, work)[0]
    _, held_again, valid_again = on_ranks(3, lambda world: work(world, split))[0]
    assert valid.total() < 0.8 * held.total()
    assert held_again == held and valid_again.keys() == valid.keys()
