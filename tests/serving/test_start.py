"""What `serve` prepares before it hands over to uvicorn."""

import os
import tempfile

import pytest
import uvicorn

from leanrec.host import limits
from leanrec.serving import meters, server


@pytest.fixture
def serve(cli, model, monkeypatch):
    """Gives the variables with which the workers would start."""
    started = []
    model.save("model")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(uvicorn, "run", lambda *_, **__: started.append(dict(os.environ)))

    def serve(options):
        assert cli(f"serve model {options}").code == 0
        return started.pop()

    return serve


@pytest.mark.parametrize(
    ("options", "threads"),
    [("", "6"), ("--workers 3", "2"), ("--workers 8", "1"), ("--workers 3 --threads 4", "4")],
)
def test_workers_share_the_containers_processors(serve, monkeypatch, options, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: 6)
    assert serve(options)["OMP_NUM_THREADS"] == threads


def test_it_needs_no_writable_folder(serve, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(server, "_SHARED_MEMORY", str(tmp_path / "memory"))
    assert meters.FOLDER not in serve("")
    assert meters.FOLDER not in serve("--workers 2")
    assert "/metrics counts only the worker that answers it" in caplog.text
    (tmp_path / "memory").mkdir()
    assert serve("--workers 2")[meters.FOLDER].startswith(str(tmp_path / "memory"))
