import errno
import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.distributed.group import SINGLE
from leanrec.objectives import Binary
from leanrec.training.checkpoint.folder import opened
from leanrec.training.checkpoint.stages import StageCache
from leanrec.training.trainer import Trainer


@pytest.fixture
def steps(monkeypatch):
    """Counts training steps, and interrupts the run when `left` of them have been taken."""

    class Steps:
        taken, left = 0, np.inf

    def step(self, batch, lr_scale, step=Trainer.step):
        if Steps.left <= 0:
            raise KeyboardInterrupt
        Steps.taken, Steps.left = Steps.taken + 1, Steps.left - 1
        step(self, batch, lr_scale)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(StageCache, "due", property(lambda self: self._folder is not None))
    return Steps


@pytest.mark.parametrize(
    "options",
    [
        {"model": "auto", "l2": None, "effort": "low", "dim": None, "hidden": None, "epochs": None},
        {"embedding": "pep"},
        {"embedding": "darts"},
        {"embedding": "dhe:imitate=0,width=8,depth=2"},
        {"embedding": "local", "model": "mlp", "dim": None},
        {
            "label": None,
            "user": "user",
            "item": "item",
            "items": {"item": range(60), "kind": [1, 2] * 30},
        },
        {"label": None, "user": "user", "item": "item", "model": "auto", "epochs": 8},
    ],
    ids=["search", "pep", "darts", "dhe", "local", "events", "retriever"],
)
def test_a_run_stopped_again_and_again_gives_the_same_file(quick, log, steps, tmp_path, options):
    options = {"budget": "8KB", "batch_size": 100, "epochs": 3} | options
    wanted = quick(log[:3000], **options)._data
    whole, steps.taken, random = steps.taken, 0, np.random.default_rng(0)
    for stops in range(100):  # noqa: B007
        steps.left = random.integers(17, max(whole // 3, 30))
        try:
            model = quick(log[:3000], **options, checkpoint=tmp_path / "state")
            break
        except KeyboardInterrupt:
            pass
    assert model._data == wanted
    assert stops >= 2 and steps.taken <= whole + 16 * stops
    steps.left = 0
    assert quick(log[:3000], **options, checkpoint=tmp_path / "state")._data == wanted
    assert {path.name for path in (tmp_path / "state").glob("*.npz")} <= {"run.npz", "split.npz"}


def test_other_rows_other_options_and_a_second_run_are_refused(quick, log, tmp_path):
    quick(log[:500], checkpoint=tmp_path)
    with pytest.raises(leanrec.OptionError, match="other rows"):
        quick(log[1:501], checkpoint=tmp_path)
    with pytest.raises(leanrec.OptionError, match=r"other options \(--dim\)"):
        quick(log[:500], checkpoint=tmp_path, dim=3)
    with opened(tmp_path, SINGLE), pytest.raises(leanrec.OptionError, match="Another run"):
        quick(log[:500], checkpoint=tmp_path)
    data = bytearray((tmp_path / "run.npz").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "run.npz").write_bytes(data)
    with pytest.raises(leanrec.ModelFileError, match="damaged"):
        leanrec.update(tmp_path, log)


def test_a_full_disk_leaves_the_old_checkpoint_model_and_scores(
    cli, quick, log, tmp_path, monkeypatch
):
    pq.write_table(log[500:1000], "new.parquet")
    quick(log[:500], checkpoint="state", out="model")
    cli("predict model new.parquet --out scores.csv")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for line in (
        "update state new.parquet --out model",
        "predict model new.parquet --out scores.csv --keep user",
    ):
        assert (result := cli(line)).code == 2 and "No space left" in result.err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def day(users, seed, rows=6000):
    random, world = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(2, 400))
    ids = random.choice(users, rows), random.integers(30, size=rows)
    logit = 1.5 * world[0, ids[0]] + world[1, ids[1]]
    return {
        "label": random.random(rows) < Binary().predict(logit),
        "user": ids[0],
        "item": ids[1],
    }


@pytest.mark.parametrize(
    "options",
    [
        {"counter": "user:item"},
        {"embedding": "table"},
        {"embedding": "hash"},
        {"embedding": "local", "model": "mlp", "dim": None},
        {"embedding": "dhe:imitate=150,depth=2", "budget": "20KB"},
    ],
    ids=lambda options: options.get("embedding", "auto"),
)
def test_an_update_learns_new_ids_and_keeps_those_that_were_absent(quick, tmp_path, options):
    options = {"budget": "9KB", "l2": 1e-3} | options
    old, new = day(range(100), 3), day(range(100, 200), 4)
    first = quick(day(range(100), 1), checkpoint=tmp_path, **options)
    second = leanrec.update(tmp_path, day(range(100, 200), 2), quiet=True)
    assert second.nbytes <= leanrec.sizes.parse_size(options["budget"])
    assert first.evaluate(new)["auc"] < 0.75 < 0.8 < second.evaluate(new)["auc"]
    assert second.evaluate(old)["auc"] > first.evaluate(old)["auc"] - 0.035
    assert leanrec.update(tmp_path, day(range(100, 200), 2), quiet=True)._data == second._data


def test_ids_that_have_faded_give_up_their_rows(quick, tmp_path):
    rows = day(range(200), 1, 1500)
    quick(rows, checkpoint=tmp_path, embedding="table", model="lr", epochs=1)
    gone = {"label": [0] * 100, "user": range(100), "item": [0] * 100}
    shares = [
        leanrec.update(tmp_path, day(range(100, 200), seed, 1500), quiet=True).evaluate(gone)[
            "unseen"
        ]["user"]
        for seed in range(2, 11)
    ]
    assert shares[0] < 0.1 and shares[-1] == 1


@pytest.mark.parametrize("model", ["lr", "deepfm"])
def test_small_updates_forget_next_to_nothing(quick, tmp_path, model):
    absent = day(range(200, 400), 9)
    before = quick(day(range(400), 1, 3000), checkpoint=tmp_path, model=model, epochs=None)
    for seed in range(2, 8):
        after = leanrec.update(tmp_path, day(range(100), seed, 60), quiet=True)
    assert after.evaluate(absent)["auc"] > before.evaluate(absent)["auc"] - 0.01
    assert after.evaluate(absent)["unseen"] == pytest.approx(
        before.evaluate(absent)["unseen"], abs=0.03
    )


def test_an_id_that_comes_once_a_day_gets_a_row(quick, tmp_path):
    def with_visitor(rows):
        rows["user"][0] = 999
        return rows

    visit, shares = {"label": [1], "user": [999], "item": [0]}, []
    quick(day(range(50), 1, 1000), checkpoint=tmp_path, embedding="table", model="lr")
    for seed in (2, 3):
        model = leanrec.update(tmp_path, with_visitor(day(range(50), seed, 1000)), quiet=True)
        shares.append(model.evaluate(visit)["unseen"]["user"])
    assert shares == [1, 0]


def test_frequent_ids_of_dhe_keep_their_vectors_when_their_rows_move(quick, tmp_path):
    options = {"embedding": "dhe:frequent=150,width=8,depth=1,imitate=100", "l2": 1e-4}
    before = quick(day(range(100, 200), 1), checkpoint=tmp_path, **options)
    after = leanrec.update(tmp_path, day([*range(20), *range(100, 200)], 2), quiet=True)
    lasting = day(range(100, 200), 3)
    assert after.evaluate(lasting)["auc"] > before.evaluate(lasting)["auc"] - 0.005


def test_an_update_reads_its_own_file_as_told_and_the_next_as_before(quick, tmp_path):
    def written(name, seed, form):
        prices = np.random.default_rng(seed).integers(1, 3000, 1500) / 1000
        labels = (prices > 1.5) ^ (np.arange(1500) % 8 == 0)
        lines = (f"{label};{form(price)}\n" for label, price in zip(labels, prices, strict=True))
        (tmp_path / name).write_text("label;price\n" + "".join(lines))
        return tmp_path / name

    state = tmp_path / "state"
    quick(written("a.csv", 1, "{:.3f}".format), checkpoint=state, model="lr")
    commas = written("b.csv", 2, lambda price: f"{price:.3f}".replace(".", ","))
    leanrec.update(state, commas, decimal=",", quiet=True)
    model = leanrec.update(state, written("c.csv", 3, "{:.3f}".format), quiet=True)
    low, high = model.predict({"price": ["1.100", "2.900"]})
    assert low < 0.2 and high > 0.8


def test_train_says_when_its_output_cannot_be_updated(cli, log):
    pq.write_table(log[:500], "a.parquet")
    line = "train a.parquet --label label --model fm --l2 0.01 --epochs 1 --out m --checkpoint"
    assert "cannot be updated" not in cli(f"{line} good").err
    assert "cannot be updated later: --embedding qr" in cli(f"{line} state --embedding qr").err
    for folder, cause in (
        ("state", "--embedding qr"),
        ("m", "not a folder"),
        ("none", "not a folder"),
    ):
        assert (
            result := cli(f"update {folder} a.parquet --out m")
        ).code == 2 and cause in result.err
