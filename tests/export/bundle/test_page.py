"""The example page, in headless Chromium."""

import json
import os
import queue
import runpy
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import leanrec

pytestmark = pytest.mark.xdist_group("bundles")

BUILD = Path(__file__).parents[3] / "examples" / "browser" / "build.py"
VISITOR = """<!doctype html><iframe src="index.html"></iframe><script type="module">
const report = (seen) => fetch("/", { method: "POST", body: JSON.stringify(seen) });
onerror = frames[0].onerror = report;
const all = (selector) => [...frames[0].document.querySelectorAll(selector)];
while (!all("ol button").length) await new Promise((done) => setTimeout(done, 20));
const lists = [];
for (const selector of ["li:nth-child(3) button", "li button", "#reset", "#reset"]) {
  lists.push(all("ol button").map((one) => [one.firstChild.textContent, one.lastChild.value]));
  all(selector)[0].click();
}
const worker = new Worker("worker.js", { type: "module" });
worker.onerror = () => report("the worker failed");
worker.onmessage = ({ data }) => report({ lists, inWorker: data });
</script>"""
WORKER = """import { load } from "./recommender/model.mjs";
const compiled = await WebAssembly.compileStreaming(fetch("recommender/model.wasm"));
postMessage((await load(compiled)).similar("hats-1", { k: 3 }));"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def visit(chromium, folder):
    """What the visitor's page reports."""
    reports = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        line = [chromium, *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
        line += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        browser = subprocess.Popen([*line, f"http://127.0.0.1:{server.server_port}/visitor.html"])
        try:
            return reports.get(timeout=120)
        finally:
            browser.terminate()
            browser.wait()
            server.shutdown()


def test_the_page_recommends_and_scores_as_one_clicks(program, tmp_path, monkeypatch):
    chromium = program("chromium")
    monkeypatch.setattr(sys, "argv", ["build.py", str(tmp_path)])
    runpy.run_path(str(BUILD))
    (tmp_path / "visitor.html").write_text(VISITOR)
    (tmp_path / "worker.js").write_text(WORKER)
    seen = visit(chromium, tmp_path)
    assert isinstance(seen, dict), seen

    recommender = leanrec.load(tmp_path / "recommender.leanrec")
    clicks = leanrec.load(tmp_path / "clicks.leanrec")
    first = seen["lists"][0][2][0]
    second = seen["lists"][1][0][0]
    for shown, history in zip(seen["lists"], ([], [first], [first, second], []), strict=True):
        items = [row["item"] for row in recommender.recommend(history=history, k=12)]
        assert [item for item, _ in shown] == items
        rows = [{"item": item, "last": history[-1] if history else None} for item in items]
        assert [chance for _, chance in shown] == pytest.approx(clicks.predict(rows), abs=1e-5)
    assert second.split("-")[0] == first.split("-")[0]  # the planted taste for one aisle
    alike = recommender.similar("hats-1", 3)
    assert [row["item"] for row in seen["inWorker"]] == [row["item"] for row in alike]
