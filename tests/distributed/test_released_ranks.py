"""A run that a release stopped on two ranks, each of which held the whole table."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import leanrec
from leanrec.training.checkpoint.stages import read_state
from leanrec.training.loop import Loop

ARCHIVE = Path(__file__).parents[1] / "released" / "0.3.0-ranks.zip"


def test_its_table_is_dealt_to_the_shards(on_ranks, tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    options = json.loads((tmp_path / "options.json").read_text())
    state = tmp_path / "stopped-on-two"
    whole = read_state(next(state.glob("stage-*.npz")))["network/embedder.layer.table.weight"]

    def work(world):
        found = []

        def run(loop):
            embedder = loop._network.embedder
            found.extend([loop.done, embedder.index, embedder.layer.table.weight.detach().numpy()])
            raise KeyboardInterrupt

        monkeypatch.setattr(Loop, "run", run)
        with suppress(KeyboardInterrupt):
            rows = pq.read_table(tmp_path / "rows.parquet")
            leanrec.train(rows, "label", **options, distributed=True, checkpoint=state)
        done, index, shard = found
        return done, index.starts, index.find_in(1, np.arange(60)), shard

    (done, first, items, shard), (_, second, other_items, other_shard) = on_ranks(2, work)
    is_first = (items != first[1])[:, None]
    start = first[1] + second[1] - 1  # of the items, which are the second vocabulary
    assert done == 32 and 20 < is_first.sum() < 40
    vectors = np.where(is_first, shard[items], other_shard[other_items])
    np.testing.assert_array_equal(vectors, whole[start + 1 :][:60])
