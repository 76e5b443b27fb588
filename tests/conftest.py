import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

import leanrec
from leanrec.cli import main
from leanrec.kernels.compiler.jit import thread_count
from leanrec.ops.threads import threads
from leanrec.testing import planted_log

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before leanrec does
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

QUICK = {"model": "deepfm", "dim": 8, "hidden": "16", "l2": 3e-4, "epochs": 4, "quiet": True}


@pytest.fixture(scope="session")
def quick():
    """`leanrec.train` as one short fit."""
    return lambda data, label="label", **options: leanrec.train(data, label, **QUICK | options)


@pytest.fixture(scope="session")
def log():
    return planted_log(8000, seed=1)


@pytest.fixture(scope="session")
def fresh():
    return planted_log(1500, seed=2)


@pytest.fixture(scope="session")
def model(quick, log, fresh):
    return quick(log, valid=fresh, budget="6KB")


@pytest.fixture
def two_threads():
    """PyTorch and the kernels run on two threads, as the other tests may not."""
    with threads(2):
        assert thread_count() == 2, "this needs two processors, or NUMBA_NUM_THREADS=2"
        yield


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["leanrec", *line.split()])
        out, err = io.StringIO(), io.StringIO()
        with (
            patch.dict(os.environ),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as stop,
        ):
            main()
        return SimpleNamespace(code=stop.value.code, out=out.getvalue(), err=err.getvalue())

    return run


def pytest_addoption(parser):
    parser.addoption("--corruptions", type=int, default=400, help="cases in each corruption test")


@pytest.fixture
def corruptions(request):
    return request.config.getoption("corruptions")
