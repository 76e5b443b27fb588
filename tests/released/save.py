"""Save models and checkpoints with the installed release, for later ones to open.

    python tests/released/save.py

Run it once at each release that changes what is stored. The rows are generated.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import leanrec
from leanrec.backbones import Backbone
from leanrec.nn import Method
from leanrec.testing import planted_log
from leanrec.training.checkpoint.stages import StageCache
from leanrec.training.trainer import Trainer

OPTIONS = {"model": "deepfm", "dim": 4, "hidden": "8", "l2": 3e-4, "epochs": 3, "batch_size": 50}
OPTIONS |= {"budget": "5KB", "history": "history:item", "group": "user", "quiet": True}
STOP = 40  # steps
SCORED = 40  # rows


def labelled_rows():
    """The planted log, and a column of each other kind that a model can read."""
    log, random = planted_log(1500, seed=1), np.random.default_rng(0)
    seconds = 1_700_000_000 + random.integers(10**6, size=len(log))
    others = {
        "at": pa.array(seconds, pa.timestamp("s")),
        "member": random.random(len(log)) < 0.5,
        "size": random.choice([1.0, 2.0, 2.5], len(log)),
        "cost": [f"{cost:.2f}".replace(".", ",") for cost in random.lognormal(size=len(log))],
    }
    return pa.table(dict(zip(log.column_names, log.columns, strict=True)) | others)


def labelled_models():
    """The options of each model of labelled rows, by its name."""
    wide = {"budget": "12KB", "categorical": "size"}
    models = {name: wide | {"embedding": name} for name in Method.registry}
    models["local"]["dim"] = None
    models |= {f"backbone-{name}": wide | {"model": name} for name in Backbone.registry}
    models["backbone-gmf"] = {"model": "gmf", "ignore": "price,at,member,size,cost"}
    models["float32"] = {"embedding": "table", "budget": None}
    models["float16"] = {"embedding": "table:bits=16", "budget": None}
    models["counters"] = wide | {"counter": "user:item", "cross": "item:price"}
    models["per-column"] = wide | {"columns": {"user": "hash", "price": "table"}}
    return {name: OPTIONS | changes for name, changes in models.items()}


def save_labelled(folder):
    pq.write_table(log := labelled_rows(), folder / "rows.parquet")
    scores = {}
    for name, options in labelled_models().items():
        model = leanrec.train(log, "label", **options, out=folder / f"{name}.model")
        scores[name] = model.predict(log[:SCORED])
    np.savez(folder / "scores.npz", **scores)
    leanrec.load(folder / "counters.model").export(folder / "counters.onnx")


def save_checkpoints(folder):
    log = pq.read_table(folder / "rows.parquet")
    options = OPTIONS | {"ignore": "at,member,size,cost"}
    (folder / "options.json").write_text(json.dumps(options))
    leanrec.train(log, "label", **options, checkpoint=folder / "finished")
    for name in ("dhe", "hash", "counters"):
        leanrec.train(log, "label", **labelled_models()[name], checkpoint=folder / f"of-{name}")
    save_stopped(folder, "stopped")
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", __file__, folder], check=True)


def save_stopped(folder, name, **more):
    log = pq.read_table(folder / "rows.parquet")
    options = json.loads((folder / "options.json").read_text()) | more
    steps = iter([Trainer.step] * STOP + [mock.Mock(side_effect=KeyboardInterrupt)])
    with (
        mock.patch.object(Trainer, "step", lambda *given: next(steps)(*given)),
        mock.patch.object(StageCache, "due", True),
        suppress(KeyboardInterrupt),
    ):
        leanrec.train(log, "label", **options, checkpoint=folder / name)


def save_recommenders(folder):
    events = [{"user": f"u{n % 40}", "item": f"i{n * n % 53}", "at": n} for n in range(600)]
    items = [{"item": f"i{n}", "kind": f"k{n % 4}", "tags": [n % 3, 7]} for n in range(60)]
    options = {"user": "user", "item": "item", "time": "at", "items": items, "quiet": True}
    options |= {"dim": 4, "l2": 1e-3, "epochs": 2, "budget": "12KB"}
    lists = {}
    for backbone, embedding in (("fm", "auto"), ("gmf", "dhe"), ("din", "residual")):
        path = folder / f"{backbone}.events"
        model = leanrec.train(events, **options, model=backbone, embedding=embedding, out=path)
        lists[path.name] = model.recommend(["u1", "u2", "stranger"], k=5)
    (folder / "recommended.json").write_text(json.dumps(lists))


def save_compressed(folder):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(300, 8, padding_idx=0), torch.nn.Linear(8, 1))
    batches = torch.randint(300, (4, 200))
    leanrec.compress(net, "3KB", batches, lambda net, ids: net(ids).square().mean())
    torch.save(net.state_dict(), folder / "compressed.pt")
    np.save(folder / "compressed.npy", net(torch.arange(300)).detach().numpy())


if __name__ == "__main__" and sys.argv[1:]:  # one of the ranks that `save_checkpoints` starts
    save_stopped(Path(sys.argv[1]), "stopped-on-two", distributed=True)
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        for save in (save_labelled, save_checkpoints, save_recommenders, save_compressed):
            save(Path(made))
        shutil.make_archive(Path(__file__).with_name(leanrec.__version__), "zip", made)
