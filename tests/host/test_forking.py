"""A forked child works, though its parent had threads. The parent is a process of its own."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys
import numpy as np

def in_child(job):
    if not (child := os.fork()):
        signal.alarm(200)
        job()
        sys.exit()  # as a gunicorn worker ends, freeing all that it holds
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"
"""

AFTER_WORK = """
import gc, torch, leanrec
from leanrec.backbones import Backbone
from leanrec.testing import planted_log

log, rows = planted_log(1500, seed=1), planted_log(9000, seed=2)
options = dict(dim=16, hidden="16", l2=1e-3, epochs=1, valid=log[:300], quiet=True, threads=2)
options |= dict(embedding="table", history="history:item")
backbones = [name for name in Backbone.registry if name != "gmf"]
for name in backbones:
    leanrec.train(log, "label", model=name, out=name, **options)
models = {name: leanrec.load(name) for name in [*backbones, sys.argv[1]]}
scores = {name: model.predict(rows) for name, model in models.items()}

def job():
    for name in list(models):
        np.testing.assert_allclose(models.pop(name).predict(rows), scores[name], atol=1e-6)
        gc.collect()
        np.testing.assert_allclose(leanrec.load(name).predict(rows), scores[name], atol=1e-6)
    again = leanrec.train(log, "label", model="dcn", **options).predict(rows)
    assert np.corrcoef(again, scores["dcn"])[0, 1] > 0.99

in_child(job)
assert torch.get_num_threads() == 2
"""

BEFORE_IMPORT = """
import torch
torch.ones(10**6).add_(1)

def job():
    from leanrec import load
    from leanrec.testing import planted_log
    assert len(load(sys.argv[1]).predict(planted_log(9000, seed=2))) == 9000

in_child(job)
"""

WITH_A_DATABASE = """
import duckdb
from leanrec.host.forking import once_per_process

database = once_per_process(duckdb.connect)
parents = id(database())

def job():
    assert id(database()) != parents and database() is database()
    assert database().execute("SELECT 1").fetchone() == (1,)

in_child(job)
"""


@pytest.fixture
def run(tmp_path):
    def run(script, path):
        environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
        del environment["ORT_DISABLE_TELEMETRY"]  # leanrec must see to that itself
        line = [sys.executable, "-c", PRELUDE + script, path]
        done = subprocess.run(line, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


def test_a_child_scores_loads_and_trains(run, model, tmp_path):
    model.export(path := tmp_path / "model.onnx")
    run(AFTER_WORK, path)


def test_a_child_makes_its_own_database_and_leaves_its_parents_alone(run):
    run(WITH_A_DATABASE, "")


def test_a_child_that_is_the_first_to_import_leanrec(run, quick, log, tmp_path):
    quick(log[:1500], model="dcn", epochs=1, out=(path := tmp_path / "model"))
    run(BEFORE_IMPORT, path)
