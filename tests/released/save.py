"""Save models and checkpoints with the installed release, for later ones to open.

    python tests/released/save.py

Run it once at each release that changes what is stored. The rows are generated.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import leanrec
from leanrec.nn import Method
from leanrec.testing import planted_log
from leanrec.training.journal import Journal
from leanrec.training.trainer import Trainer

OPTIONS = {"model": "deepfm", "dim": 4, "hidden": "8", "l2": 3e-4, "epochs": 3, "batch_size": 50}
OPTIONS |= {"budget": "5KB", "history": "history:item", "group": "user", "quiet": True}
STOP = 40  # steps


def save(folder):
    pq.write_table(log := planted_log(1500, seed=1), folder / "rows.parquet")
    scores = {}
    for name in Method.registry:
        options = OPTIONS | {"embedding": name, "dim": None if name == "local" else 4}
        model = leanrec.train(log, "label", **options, out=folder / f"{name}.model")
        scores[name] = model.predict(log[:40])
    (folder / "options.json").write_text(json.dumps(OPTIONS))
    np.savez(folder / "scores.npz", **scores)
    leanrec.train(log, "label", **OPTIONS, checkpoint=folder / "finished")
    steps = iter([Trainer.step] * STOP + [mock.Mock(side_effect=KeyboardInterrupt)])
    with (
        mock.patch.object(Trainer, "step", lambda *given: next(steps)(*given)),
        mock.patch.object(Journal, "due", True),
        suppress(KeyboardInterrupt),
    ):
        leanrec.train(log, "label", **OPTIONS, checkpoint=folder / "stopped")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        save(Path(made))
        shutil.make_archive(Path(__file__).with_name(leanrec.__version__), "zip", made)
