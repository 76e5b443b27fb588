"""A bundle of frappe at 24 KB, beside ONNX Runtime, compiled LightGBM and `predict`.

    python benchmarks/bundles.py DATA PEER_PYTHON [MODEL]

It needs `cc`, Node, and the environment that `make .venv-bundle-peers/installed` makes. Without
a MODEL, it trains one. All run on one thread and in turns, and a time is the least processor time
of seven. The bundle reads raw cells, and its peers are given ready keys or codes.
"""

import ctypes
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
from command import Targets, run, table, train
from command import leanrec as command

import leanrec
from leanrec.export.bundle.writer import contents_of
from leanrec.features.cells import buffers, text
from leanrec.kernels.bundle.cells import CELL, INTEGER, TEXT
from leanrec.ops.threads import threads

HERE = Path(__file__).parent
ONNX_ROWS = 1000
REPORT = """
import time
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(time.process_time(), int(peak[0].split()[1]) * 1024)"""


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def raw_cells(rows):
    """`[rows, columns]` of `leanrec_cell`, and the text that they point to."""
    cells = np.zeros((len(rows), rows.num_columns), CELL)
    held = []
    for own, column in zip(cells.T, rows.columns, strict=True):
        if pa.types.is_integer(column.type):
            own["kind"] = INTEGER
            own["value"] = column.to_numpy()
        else:
            data, bounds = buffers(text(column.combine_chunks()))
            own["kind"] = TEXT
            own["size"] = np.diff(bounds)
            own["value"] = data.ctypes.data + bounds[:-1]
            held.append(data)
    return cells, held


def in_turns(contenders):
    """Microseconds a row, for each function and its number of rows."""
    best = [np.inf] * len(contenders)
    for _ in range(7):
        for at, (work, count) in enumerate(contenders):
            start = time.process_time()
            work()
            best[at] = min(best[at], (time.process_time() - start) * 1e6 / count)
    return best


def from_c(model, rows, keys, folder):
    native = folder / "native"
    objects = native / "libmodel.a", folder / "forest.o", "-lm"
    run(
        "cc",
        "-O2",
        "-shared",
        "-fPIC",
        HERE / "bundles.c",
        "-I",
        native,
        *objects,
        "-o",
        folder / "so",
    )
    loops = ctypes.CDLL(folder / "so")
    cells, _held = raw_cells(rows)
    count = len(rows)
    scores = np.empty(count)
    assert loops.open_model() == loops.score(address(cells), count, count, address(scores)) == 0
    np.testing.assert_allclose(scores, model.predict(rows), rtol=0, atol=1e-5)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    feeds = [{name: own[at : at + 1] for name, own in keys.items()} for at in range(ONNX_ROWS)]
    codes = np.load(folder / "rows.npy")
    return in_turns(
        [
            (lambda: loops.score(address(cells), count, 1, address(scores)), count),
            (lambda: [session.run(None, feed) for feed in feeds], ONNX_ROWS),
            (lambda: loops.score_by_forest(address(codes), count, address(scores)), count),
            (lambda: loops.score(address(cells), count, count, address(scores)), count),
            (lambda: model.predict(rows), count),
        ]
    )


def from_node(rows, keys, folder, peers):
    ready = [[(name, str(own[at])) for name, own in keys.items()] for at in range(ONNX_ROWS)]
    (folder / "rows.json").write_text(json.dumps({"rows": rows.to_pylist(), "keys": ready}))
    return json.loads(run("node", HERE / "bundles.mjs", folder, peers).out)


def first_scores(row, folder):
    """Milliseconds and megabytes, from the start of Python, for the bundle and for ONNX."""
    starts = (
        f"import sys; sys.path.insert(0, {str(folder / 'native')!r}); import model",
        f"import leanrec; model = leanrec.load({str(folder / 'model.onnx')!r})",
    )
    scripts = [f"{start}; model.predict([{row!r}]){REPORT}" for start in starts]
    found = [[run(sys.executable, "-c", one).out.split() for one in scripts] for _ in range(7)]
    return (np.array(found, float).min(0) * (1e3, 1e-6)).T


def export_seconds(path, folder, target):
    """The processor time of the whole command, once the kernels are cached."""
    line = "export", path, "--bundle", folder / target, "--target", target
    command(*line)
    start = sum(os.times()[2:4])
    command(*line)
    return sum(os.times()[2:4]) - start


def sizes(model, folder, seconds, targets):
    for target, taken in seconds.items():
        files = [path for path in (folder / target).glob("*.*") if path.suffix != ".a"]
        more = sum(path.stat().st_size for path in files) - model.nbytes
        yield f"KB more than the file, {target}", *targets.at_most(more / 1000, 60, ".1f")
        yield f"Seconds to export, {target}", *targets.at_most(taken, 10, ".1f")
    served = [(folder / "wasm" / name).read_bytes() for name in ("model.wasm", "model.mjs")]
    runtime = sum(len(gzip.compress(one)) for one in served)
    runtime -= len(gzip.compress(contents_of(model._file).image))
    yield "KB of runtime, gzipped", *targets.at_most(runtime / 1000, 25, ".1f")


def main(data, peer_python, folder, path=None):
    task = data / "frappe"
    if path is None:
        train(task, path := folder / "model.leanrec", "--budget=24KB")
    model = leanrec.load(path)
    model.export(folder / "model.onnx")
    seconds = {target: export_seconds(path, folder, target) for target in ("wasm", "native")}
    line = HERE / "peer_forest.py", task, model.metrics["auc"], folder
    forest = json.loads(run(peer_python, *line).out.splitlines()[-1])
    rows = pq.read_table(task / "test.parquet").select(list(model.roles))
    keys = model._schema.read({name: rows[name].combine_chunks() for name in model.roles})
    with threads(1):
        one, onnx, trees, batch, predict = from_c(model, rows, keys, folder)
    in_node = from_node(rows, keys, folder, peer_python.absolute().parents[1])
    times, megabytes = first_scores(rows.slice(0, 1).to_pylist()[0], folder)

    targets = Targets()
    compared = [
        ("One row through C, µs", "ONNX Runtime", one, onnx, 5),
        ("One row through C, µs", "LightGBM by lleaves", one, trees, 2),
        ("One row in Node, µs", "ONNX Runtime Web", *in_node, 5),
        ("A batch through C, µs a row", "`predict`", batch, predict, 0.8),
        ("To the first score, ms", "The ONNX export", *times, 10),
        ("To the first score, MB", "The ONNX export", *megabytes, 10),
    ]
    table(
        f"{model}, test AUC {model.evaluate(task / 'test.parquet')['auc']:.4f}. LightGBM has "
        f"{forest['trees']} trees of {forest['leaves']} leaves, and test AUC {forest['auc']:.4f}.",
        ["", "Peer", "Bundle", "Peer's", "Ratio", "At least"],
        [
            (what, peer, f"{ours:.2f}", f"{theirs:.2f}", *targets.at_least(theirs / ours, least))
            for what, peer, ours, theirs, least in compared
        ],
    )
    memory = "MB to the first score", *targets.at_most(megabytes[0], 20, ".1f")
    table(
        "The bundle", ["", "Measured", "At most"], [*sizes(model, folder, seconds, targets), memory]
    )
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(name), *sys.argv[3:])
