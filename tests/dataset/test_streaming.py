"""Logs that are larger than memory. The allowance is made tiny, so that a small log is one."""

import os
import tempfile

import numpy as np
import pyarrow as pa
import pytest

import leanrec
from leanrec.budget import search
from leanrec.dataset import memory
from leanrec.dataset.vocab.counts import Counts
from leanrec.io import parts
from leanrec.io.spill import SpillFile
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read


@pytest.fixture
def cramped(monkeypatch):
    def cramp(ids=10**6):
        allowance = memory.Allowance(100_000, ids * memory.bytes_per_id(17))
        monkeypatch.setattr(memory.Allowance, "of", lambda size: allowance)
        monkeypatch.setattr(parts, "BATCH_ROWS", 300)

    return cramp


def rows_of(dataset):
    parts = [examples.translate(dataset.vocabulary.keys) for examples in dataset.train]
    return sorted(
        (*part.singles[row, :2], *part.lists[0].at(row), part.labels[row])
        for part in parts
        for row in range(len(part))
    )


def test_every_row_reaches_training_once_and_each_shard_is_a_fair_sample(cramped, log, fresh):
    ordered, options = log.sort_by("label"), TrainOptions(label="label", valid=fresh)
    whole = read(ordered, options)
    cramped()
    streamed = read(ordered, options)
    assert len(streamed.train.sizes) > 5 and rows_of(streamed) == rows_of(whole)
    assert all(abs(shard.labels.mean() - whole.mean_targets[0]) < 0.02 for shard in streamed.train)


@pytest.mark.parametrize(
    "options", [{}, {"embedding": "hash"}, {"counter": "user:item", "weight": "w"}]
)
def test_a_sorted_log_on_disk_trains_as_well_as_a_shuffled_one_in_memory(
    cramped, quick, log, fresh, options
):
    if "weight" in options:
        log = log.append_column("w", pa.array(np.arange(len(log)) % 2 + 1))
    wanted = quick(log, **options).evaluate(fresh)["auc"]
    cramped()
    for column in ("label", "user"):
        assert quick(log.sort_by(column), **options).evaluate(fresh)["auc"] > wanted - 0.01


def test_the_most_frequent_ids_are_admitted_wherever_they_stand(cramped):
    random = np.random.default_rng(0)
    ids = np.r_[np.arange(1000, 7000) // 2, random.integers(20, size=1000)]
    cramped(ids=50)
    rows = {"label": random.integers(2, size=7000), "id": [f"x{one}" for one in ids]}
    dataset = read(rows, TrainOptions(label="label"))
    ((_, counts),) = dataset.vocabulary.entries()
    assert len(counts) <= 50 and np.sum(counts > 25) == 20
    assert dataset.vocabulary.counts.sum() == dataset.rows


def test_one_odd_cell_outside_the_sample_still_sets_the_role(cramped):
    random = np.random.default_rng(0)
    cells = [str(one) for one in random.geometric(0.05, 20_000)]
    cells[15_001] = "x7"
    cramped()
    dataset = read(
        {"label": random.integers(2, size=20_000), "count": cells}, TrainOptions(label="label")
    )
    assert [(column.role, column.whole) for column in dataset.schema.columns] == [
        ("categorical", False)
    ]


@pytest.mark.parametrize("rule", ["group", "time"])
def test_validation_does_not_leak_across_chunks(cramped, rule):
    random = np.random.default_rng(0)
    rows = {"label": random.integers(2, size=20_000), "a": random.integers(50, size=20_000)}
    cramped()
    dataset = read(rows, TrainOptions(label="label", categorical="a", **{rule: "a"}))
    trained = {code for shard in dataset.train for code in shard.singles[:, 0]}
    assert len(dataset.valid) > 100 and not trained & set(dataset.valid.singles[:, 0])


def test_the_search_uses_a_sample_and_the_winner_all_the_rows(
    cramped, monkeypatch, log, fresh, capsys
):
    cramped()
    monkeypatch.setitem(search._EFFORTS, "low", search._Effort(0, 3000, False))
    model = leanrec.train(log, "label", valid=fresh, effort="low", epochs=4)
    assert "Now training on all of them" in capsys.readouterr().err
    assert model.inspect()["training_rows"] == len(log) and model.evaluate(fresh)["auc"] > 0.87


def test_the_cache_leaves_nothing_behind_and_a_full_disk_is_named(
    cramped, quick, log, tmp_path, monkeypatch
):
    cramped()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    quick(log, epochs=1)
    assert not os.listdir(tmp_path)  # noqa: PTH208
    if os.path.exists("/dev/full"):  # noqa: PTH110
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda prefix: open("/dev/full", "r+b", 0))  # noqa: PTH123, SIM115
        with pytest.raises(OSError, match="set TMPDIR"):
            quick(log)


def test_evaluation_in_bounded_memory_gives_the_same_figures(cramped, model, fresh, monkeypatch):
    rows = fresh.append_column("w", pa.array(np.arange(len(fresh)) % 3))
    exact = model.evaluate(rows, "user", weight="w")
    cramped()
    monkeypatch.setattr("leanrec.objectives.metrics.EXACT_ROWS", 400)
    merged = model.evaluate(rows, "user", weight="w")
    for drift in ("unseen", "shift"):
        assert merged.pop(drift) == exact.pop(drift)
    assert merged == pytest.approx(exact, abs=1e-5)


def test_trimmed_counts_keep_the_frequent_keys():
    random, counts = np.random.default_rng(0), Counts()
    stream = random.zipf(1.3, 50_000)
    for part in np.array_split(stream, 50):
        counts.add(part, np.ones(len(part)))
        counts.trim(600, 300)
        assert len(counts) <= 600
    assert np.array_equal(counts.of(np.arange(1, 30))[0], np.bincount(stream.clip(max=30))[1:30])


def test_too_little_memory_and_too_many_events_are_refused(cramped, quick, log):
    with pytest.raises(leanrec.OptionError, match=r"at least 1\.0 GB"):
        quick(log, memory="200MB")
    cramped(ids=10)
    with pytest.raises(leanrec.DataError, match="Raise --memory"):
        quick(log, None, user="user", item="item")


def test_a_shelf_gives_the_same_arrays_from_memory_and_from_its_file():
    spill_file, arrays = (
        SpillFile(capacity=1000),
        [np.arange(size * 3).reshape(-1, 3) for size in (30, 30, 5)],
    )
    held = list(map(spill_file.put, arrays))
    assert [isinstance(one, np.ndarray) for one in held] == [True, False, True]
    assert all(np.array_equal(one[2:9], own[2:9]) for one, own in zip(held, arrays, strict=True))
