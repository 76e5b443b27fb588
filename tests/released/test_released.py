"""What a release saved still opens. `save.py` made the archives."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import leanrec
from leanrec.testing import planted_log


def unpacked(release, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.zip"), folder)
    return folder


@pytest.fixture(params=["0.2.0", "0.2.2", "0.3.0"])
def saved(request, tmp_path):
    return unpacked(request.param, tmp_path)


@pytest.fixture(params=["0.2.2", "0.3.0"])
def everything(request, tmp_path):
    """An archive that also holds recommenders, an export and a compressed network."""
    return unpacked(request.param, tmp_path)


def test_its_models_score_as_they_did(saved):
    rows = pq.read_table(saved / "rows.parquet")[:40]
    with np.load(saved / "scores.npz") as scores:
        assert len(scores) == len(list(saved.glob("*.model"))) > 10
        for name, wanted in scores.items():
            found = leanrec.load(saved / f"{name}.model").predict(rows)
            np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=name)


def test_its_stopped_run_goes_on_to_the_same_validation_figures(saved, caplog):
    rows = pq.read_table(saved / "rows.parquet")
    options = json.loads((saved / "options.json").read_text())
    with caplog.at_level(logging.INFO, "leanrec"):
        resumed = leanrec.train(rows, "label", **options, checkpoint=saved / "stopped")
    assert "Resuming after 1.33 epochs" in caplog.text
    finished = leanrec.train(rows, "label", **options, checkpoint=saved / "finished")
    assert resumed.metrics == pytest.approx(finished.metrics, abs=0.005)


def test_its_finished_run_learns_from_new_rows(saved):
    rows, fresh = pq.read_table(saved / "rows.parquet"), planted_log(1500, seed=3)
    options = json.loads((saved / "options.json").read_text())
    before = leanrec.train(rows, "label", **options, checkpoint=saved / "finished")
    after = leanrec.update(saved / "finished", planted_log(3000, seed=2), quiet=True)
    assert after.evaluate(fresh)["auc"] > before.evaluate(fresh)["auc"]


@pytest.mark.parametrize("name", ["dhe", "hash", "counters"])
def test_its_other_kinds_of_checkpoint_learn_from_new_rows(everything, name):
    rows = pq.read_table(everything / "rows.parquet")

    def with_other_columns(log):
        for column in ("at", "member", "size", "cost"):
            log = log.append_column(column, rows[column].take(np.arange(len(log)) % len(rows)))
        return log

    new, fresh = (with_other_columns(planted_log(3000, seed)) for seed in (2, 3))
    before = leanrec.load(everything / f"{name}.model")
    after = leanrec.update(everything / f"of-{name}", new, quiet=True)
    assert after.evaluate(fresh)["auc"] > before.evaluate(fresh)["auc"]


def test_its_models_need_pytorch_no_more_than_new_ones(everything):
    models = {path.stem: leanrec.load(path).inspect() for path in everything.glob("*.model")}
    assert {found["format_version"] for found in models.values()} in ({1}, {2})
    by_kernels = {name for name, found in models.items() if found["engine"] == "kernel"}
    assert by_kernels >= {"adaptive", "pep", "magnitude", "local", "backbone-pnn", "counters"}


def test_its_recommenders_give_the_same_lists(everything):
    lists = json.loads((everything / "recommended.json").read_text())
    assert len(lists) == 3
    for name, wanted in lists.items():
        found = leanrec.load(everything / name).recommend(["u1", "u2", "stranger"], k=5)
        assert found == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in wanted]


def test_its_export_scores_as_its_model_did(everything):
    rows = pq.read_table(everything / "rows.parquet")[:40]
    found = leanrec.load(everything / "counters.onnx").predict(rows)
    with np.load(everything / "scores.npz") as scores:
        np.testing.assert_allclose(found, scores["counters"], atol=1e-5)


def test_its_compressed_network_gives_the_same_outputs(everything):
    net = torch.nn.Sequential(torch.nn.Embedding(300, 8, padding_idx=0), torch.nn.Linear(8, 1))
    found = leanrec.restore(net, everything / "compressed.pt")(torch.arange(300))
    np.testing.assert_allclose(found.detach(), np.load(everything / "compressed.npy"), atol=1e-5)
