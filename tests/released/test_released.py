"""What a release saved still opens. `save.py` made the archives."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.testing import planted_log


@pytest.fixture(params=["0.2.0"])
def saved(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    return tmp_path


def test_its_models_score_as_they_did(saved):
    rows = pq.read_table(saved / "rows.parquet")[:40]
    with np.load(saved / "scores.npz") as scores:
        assert len(scores) == len(list(saved.glob("*.model"))) > 10
        for name, wanted in scores.items():
            found = leanrec.load(saved / f"{name}.model").predict(rows)
            np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=name)


def test_its_stopped_run_goes_on_to_the_same_model(saved, caplog):
    rows = pq.read_table(saved / "rows.parquet")
    options = json.loads((saved / "options.json").read_text())
    with caplog.at_level(logging.INFO, "leanrec"):
        resumed = leanrec.train(rows, "label", **options, checkpoint=saved / "stopped")
    assert "Resuming after 1.33 passes" in caplog.text
    finished = leanrec.train(rows, "label", **options, checkpoint=saved / "finished")
    assert np.abs(resumed.predict(rows) - finished.predict(rows)).mean() < 0.02


def test_its_finished_run_learns_from_new_rows(saved):
    before, fresh = leanrec.load(saved / "adaptive.model"), planted_log(1500, seed=3)
    after = leanrec.update(saved / "finished", planted_log(3000, seed=2), quiet=True)
    assert after.evaluate(fresh)["auc"] > before.evaluate(fresh)["auc"]
