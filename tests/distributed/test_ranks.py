"""Two real processes, joined by Gloo on loopback."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.dataset.events.synthetic import shop_log

OPTIONS = {
    "label": "label",
    "model": "deepfm",
    "dim": 8,
    "hidden": "16",
    "l2": 3e-4,
    "budget": "6KB",
}


STREAMING = """
import os, torch.distributed, leanrec
from leanrec.dataset.memory import Allowance

class Cramped(Allowance):
    events = 1000
    window = 6000

# The ranks' machines differ: only the second has too little memory for the events.
own = Cramped(60_000, 10**8) if os.environ["RANK"] == "1" else Allowance.of(None)
Allowance.of = lambda _: own
torch.distributed.init_process_group("gloo")
run = {"distributed": True, "threads": 1}
recipe = {"user": "user", "item": "item", "time": "step", "model": "retriever", "dim": 16}
leanrec.train("first.parquet", **recipe, **run, embedding="table", epochs=2, checkpoint="state")
leanrec.update("state", "second.parquet", **run, epochs=1).save("model" + os.environ["RANK"])
torch.distributed.destroy_process_group()
"""


def start(folder, *extra, options=OPTIONS, program=("-m", "leanrec")):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in options.items()]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    return [
        subprocess.Popen(
            [
                sys.executable,
                *program,
                "train",
                "rows",
                *flags,
                "--out=model",
                "--threads=1",
                *extra,
            ],
            cwd=folder,
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


def test_uneven_ranks_match_one_process_and_resume_after_one_is_killed(model, log, fresh, tmp_path):
    (tmp_path / "rows").mkdir()
    ordered = log.sort_by("user")  # each rank has users of its own, and one has too few rows
    pq.write_table(ordered[:7980], tmp_path / "rows" / "a.parquet")
    pq.write_table(ordered[7980:], tmp_path / "rows" / "b.parquet")
    extra = "--epochs=15", "--checkpoint=state"
    first, second = start(tmp_path, *extra)
    while not list((tmp_path / "state").glob("stage-*.npz")):
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.01)
    second.kill()
    first.communicate(timeout=120), second.communicate()
    assert first.returncode and not (tmp_path / "model").exists()

    (out, err), (quiet, _) = (rank.communicate(timeout=300) for rank in start(tmp_path, *extra))
    assert "Saved" in out and not quiet and "a step" in err, err
    together, alone = (
        leanrec.load(tmp_path / "model"),
        leanrec.train(log, **OPTIONS, epochs=15, quiet=True),
    )
    assert together.inspect()["columns"]["user"]["ids"] == 60
    assert together.evaluate(fresh)["auc"] == pytest.approx(alone.evaluate(fresh)["auc"], abs=0.012)


def test_two_ranks_train_a_retriever_as_well_as_one(tmp_path):
    events = shop_log(1500, 11).to_pandas()
    earlier, later = events[events["step"] < 10], events[events["step"] == 10]
    (tmp_path / "rows").mkdir()
    earlier.to_parquet(tmp_path / "rows" / "events.parquet")
    options = {"user": "user", "item": "item", "time": "step", "model": "retriever", "dim": 16}
    options |= {"epochs": 6, "budget": "30KB"}
    for process in start(tmp_path, options=options):
        assert process.communicate(timeout=300) and process.returncode == 0
    models = leanrec.load(tmp_path / "model"), leanrec.train(earlier, **options, quiet=True)
    together, alone = (model.evaluate(later, events=earlier)["recall@10"] for model in models)
    assert together > 0.9 * alone > 0.25


def test_two_ranks_stream_events_and_update_as_well_as_one_process(tmp_path):
    events = shop_log(1500, 12).to_pandas().sort_values("step")
    events[:15_000].to_parquet(first := tmp_path / "first.parquet")
    events[15_000:16_500].to_parquet(second := tmp_path / "second.parquet")
    for process in start(tmp_path, program=("-c", STREAMING)):
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
    with np.load(tmp_path / "state" / "run.npz") as arrays:
        assert "bulk/50/items" in arrays
    assert (tmp_path / "model0").read_bytes() == (tmp_path / "model1").read_bytes()
    options = {"user": "user", "item": "item", "time": "step", "model": "retriever", "dim": 16}
    leanrec.train(
        first, **options, embedding="table", epochs=2, checkpoint=tmp_path / "alone", quiet=True
    )
    models = leanrec.load(tmp_path / "model0"), leanrec.update(tmp_path / "alone", second, epochs=1)
    together, alone = (m.evaluate(events[16_500:], events=events[:16_500]) for m in models)
    assert together["recall@10"] > 0.9 * alone["recall@10"] > 0.25
