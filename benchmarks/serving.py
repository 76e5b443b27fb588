"""Scoring raw rows in-process and over HTTP, beside `plain.py` with the same backbone.

    python benchmarks/serving.py DATA [SECONDS]

The rows are frappe's. The load comes from `wrk`, with 64 connections on loopback. While leanrec is
under its longest load, its model file is replaced five times.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import torch
from command import LEANREC, Targets, run, table
from plain import Plain

import leanrec

DIM, HIDDEN = 16, (256, 128)
REPORT = """done = function(s, latency)
  local e = s.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  print(string.format("[%f, %f, %f, %d]", s.requests / s.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, failed))
end"""


def in_process(scorers, rows, targets):
    def microseconds(scorer):
        return (
            min(timeit.repeat(lambda: [scorer.predict([row]) for row in rows], number=1, repeat=7))
            * 1e6
            / len(rows)
        )

    plain, file, export = map(microseconds, scorers)
    yield "Plain PyTorch", f"{plain:.1f}", "", ""
    yield "Model file", f"{file:.1f}", *targets.at_least(plain / file, 3)
    yield "Its ONNX export", f"{export:.1f}", f"{plain / export:.2f}", ""


@contextmanager
def serving(*line):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, line), str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            client = httpx.Client(transport=httpx.HTTPTransport(retries=10), trust_env=False)
            client.get(f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}", process.pid, client
        finally:
            process.terminate()


def load(url, rows, seconds, folder):
    """Requests a second, p50 and p99 in milliseconds, and failures."""
    request = f'wrk.method = "POST"\nwrk.body = [=[{json.dumps({"rows": rows})}]=]\n'
    (script := folder / "load.lua").write_text(request + REPORT)
    printed = run(
        "wrk", "-t1", "-c64", f"-d{seconds}s", "--timeout=10s", "-s", script, f"{url}/predict"
    ).out
    return json.loads(printed.splitlines()[-1])


def megabytes(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def over_http(source, models, rows, seconds, folder, targets):
    sizes, script = ",".join(map(str, HIDDEN)), Path(__file__).with_name("plain.py")
    with serving(sys.executable, script, source, DIM, sizes) as (url, *_):
        theirs = [load(url, rows[:count], 6, folder) for count in (1, 100)]
    models[0].save(path := folder / "served")
    with (
        serving(LEANREC, "serve", path, "--port") as (url, pid, client),
        ThreadPoolExecutor() as pool,
    ):
        ours = [load(url, rows[:1], 6, folder)]
        running, held = pool.submit(load, url, rows[:100], seconds, folder), []
        for turn in range(1, 7):
            time.sleep(seconds / 6.5)
            held.append(megabytes(pid))
            if turn < 6:
                models[turn % 2].save(path)
        ours.append(running.result())
        targets.at_least(client.get(f"{url}/health").json()["loads"], 6)
    for count, mine, plain in zip((1, 100), ours, theirs, strict=True):
        targets.at_most(mine[3], 0)
        ratio = (
            targets.at_least(mine[0] / plain[0], 2)
            if count > 1
            else (f"{mine[0] / plain[0]:.2f}", "")
        )
        yield (
            count,
            "Plain",
            f"{plain[0]:,.0f}",
            f"{plain[1]:.1f}",
            f"{plain[2]:.1f}",
            plain[3],
            "",
            "",
        )
        yield (
            count,
            "leanrec",
            f"{mine[0]:,.0f}",
            f"{mine[1]:.1f}",
            f"{mine[2]:.1f}",
            mine[3],
            *ratio,
        )
    targets.at_most(held[-1] / held[1], 1.05)
    print("\nResident MB before each replacement, and at the end:", *(f"{one:.0f}" for one in held))


def main(source, seconds, folder):
    every, targets = pq.read_table(source), Targets()
    options = {
        "model": "deepfm",
        "dim": DIM,
        "hidden": HIDDEN,
        "l2": 1e-4,
        "epochs": 2,
        "quiet": True,
    }
    models = [leanrec.train(every, "label", seed=seed, **options) for seed in range(2)]
    models[0].export(folder / "model.onnx")
    rows = every.drop_columns("label")[:500].to_pylist()
    torch.set_num_threads(1)
    scorers = Plain(every, DIM, HIDDEN), models[0], leanrec.load(folder / "model.onnx")
    table(
        "One raw row",
        ["", "Microseconds", "Speed-up", "Target"],
        in_process(scorers, rows, targets),
    )
    headings = ["Rows", "Server", "Requests/s", "p50 ms", "p99 ms", "Failed", "Ratio", "Target"]
    table("Over HTTP", headings, over_http(source, models, rows, seconds, folder, targets))
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1], "frappe", "train.parquet"), int([*sys.argv, 60][2]), Path(scratch))
