"""Scoring encoded rows with a packed DeepFM 256-128, beside ONNX Runtime on the float32 model.

    python benchmarks/batch_scoring.py

The rows are the generated workload's. ONNX Runtime is given row numbers, and leanrec is given keys
that it must still look up. ONNX Runtime gets its best batch size. They take turns, and speeds are
medians. Then a new process loads the file, to see what memory it takes beyond a tiny model's.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from command import Targets, run, table
from plain import DeepFM
from workload import DIM, SIZES, THREADS, generate

import leanrec
from leanrec.features.examples import Examples

HIDDEN, ROWS, TURNS = (256, 128), 65_536, 5
HELD = """
import ctypes, gc, re, sys, leanrec
def resident(path):
    model = leanrec.load(path)
    model.predict([dict.fromkeys(model.roles, 1)])
    gc.collect(), ctypes.CDLL(None).malloc_trim(0)
    return model, int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
(_, before), (_, after) = map(resident, sys.argv[1:])
print(after - before)
"""


def train(rows, path, **options):
    ids, labels = generate(rows)
    columns = {f"C{at}": column for at, column in enumerate(ids.T)}
    fixed = {"model": "deepfm", "dim": DIM, "l2": 1e-7, "epochs": 1, "min_count": 1, "quiet": True}
    return leanrec.train(
        columns | {"y": labels}, "y", categorical=[*columns], out=path, **fixed, **options
    )


def speed(score, sizes):
    return ROWS / min(min(timeit.repeat(lambda n=n: score(n), number=1, repeat=3)) for n in sizes)


def main(folder, targets):
    model = train(
        400_000, folder / "packed", hidden=HIDDEN, budget="4MB", embedding="adaptive:tolerance=1e-9"
    )
    train(100, folder / "tiny", hidden=[2])
    ids = generate(ROWS, 1)[0].astype(np.int64)
    examples, rows = Examples.of(model._schema.layout, list(ids.T)), ids + (SIZES.cumsum() - SIZES)
    plain, shapes = DeepFM(int(SIZES.sum()), len(SIZES), DIM, HIDDEN).eval(), ({0: "batch"},)
    torch.onnx.export(
        plain,
        (torch.from_numpy(rows[:9]),),
        folder / "a.onnx",
        dynamic_shapes=shapes,
        verbose=False,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "a.onnx", settings)

    def runtime(size):
        return [session.run(None, {"ids": part}) for part in np.split(rows, ROWS // size)]

    def packed(_):
        return model._engine.raw_of_keys(examples)

    turns = [(speed(runtime, (256, 1024, 4096)), speed(packed, range(3))) for _ in range(TURNS)]
    theirs, ours = np.median(turns, 0)
    held = int(run(sys.executable, "-c", HELD, folder / "tiny", folder / "packed").out)
    rows = [
        ("Rows a second", f"{theirs:,.0f}", f"{ours:,.0f}", *targets.at_least(ours / theirs, 2)),
        (
            "Bytes: the file, and in memory",
            f"{model.nbytes:,}",
            f"{held:,}",
            *targets.at_most(held / model.nbytes, 3),
        ),
    ]
    table("DeepFM 256-128", ["", "Reference", "leanrec", "Ratio", "Target"], rows)
    targets.exit()


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Targets())
