"""Ranks that shard a table take the steps that one process takes on all their rows."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from torch.testing import assert_close

from leanrec.backbones import Backbone, Network, Shape
from leanrec.backbones.network import Head
from leanrec.dataset import bases
from leanrec.distributed.route import owners_of
from leanrec.distributed.sharding import ShardIndex
from leanrec.features.examples import Examples, Layout, Ragged
from leanrec.nn import Embedder
from leanrec.nn.basis import SharedVectors
from leanrec.nn.methods.gained import GainedTable
from leanrec.objectives import Binary
from leanrec.ops import hardware
from leanrec.storage.keyindex import KeyIndex
from leanrec.training.trainer import Trainer
from leanrec.training.warm_start import Anchored

KEYS = [np.arange(size) for size in (1, 400, 8, 2000)]
STARTS = np.cumsum([0, *(len(own) + 1 for own in KEYS)])
EVERY = np.concatenate([np.r_[-5, own] for own in KEYS])  # no row has the key -5
LAYOUT = Layout((0, 1, 1, 2, 3), (False, False, True, False, False))
CUTS = [0, 290, 291, 330]  # of each batch, among three ranks
CASES = [("deepfm", False), ("lr", True), ("pnn", True)]  # pnn takes autograd's way


def examples():
    random = np.random.default_rng(0)
    fields = []
    for vocab, is_list in zip(LAYOUT.vocabs, LAYOUT.is_list, strict=True):
        lengths = random.integers(4, size=1320) if is_list else np.ones(1320, int)
        codes = random.integers(*STARTS[vocab : vocab + 2], lengths.sum()).astype(np.int32)
        fields.append(Ragged.of(codes, lengths) if is_list else codes)
    return replace(Examples.of(LAYOUT, fields), labels=random.random(1320, np.float32))


def network_of(index, model, anchored):
    """A key starts from the same vector whichever index has it."""
    torch.manual_seed(0)
    kind = Backbone.registry[model]
    dim = 5 * kind.has_vectors
    width = dim + kind.has_linear
    head = Head(kind(Shape(LAYOUT, dim, (12, 6), 1)))
    shared = SharedVectors(index, {2: bases.of_buckets(np.ones(8), np.ones(8), 20)}, width)
    vectors = torch.rand(len(EVERY), width) - 0.5
    codes = np.zeros(index.rows, int)
    codes[index.find(EVERY, STARTS)] = np.arange(len(EVERY))
    codes[index.starts[:-1]] = STARTS[:-1]
    layer = GainedTable(index.starts, width, 1e9, shared)
    layer.table.weight.data = vectors[codes]
    if anchored:
        layer.table = Anchored(vectors[codes], vectors[codes, 0].abs(), 1, True)
    return Network(Embedder(index, layer, 32), head)


def trained(network, ids, first, last, **ranks):
    """The raw outputs of the rows after four steps."""
    rows = examples().translate(ids)
    trainer = Trainer(network, Binary(), rate=0.002, l2=0.3, **ranks)
    batches = [rows.batch(at + np.arange(first, last)) for at in range(0, len(rows), CUTS[-1])]
    for batch, trainer.coming in zip_longest(batches, batches[1:3]):
        trainer.step(batch, 0.9)
    trainer.release()
    return network.raw(rows.slice(0, 0 if last - first == 1 else len(rows)))


def test_uneven_ranks_take_the_steps_of_one_process(on_ranks, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    whole = KeyIndex.build(KEYS, [False] * len(KEYS))
    rows = whole.find(EVERY, STARTS).astype(np.int32)
    wanted = [trained(network_of(whole, *case), rows, 0, CUTS[-1]) for case in CASES]

    def work(world):
        index = ShardIndex.of([own[owners_of(own, world) == world.rank] for own in KEYS], world)
        ids = index.ids(EVERY, STARTS)
        cuts = CUTS[world.rank : world.rank + 2]
        found = [trained(network_of(index, *case), ids, *cuts, world=world) for case in CASES]
        return index.rows, found

    sizes, (first, _, third) = zip(*on_ranks(3, work), strict=True)
    assert max(sizes) < 0.37 * whole.rows
    assert_close(first, wanted, atol=2e-5, rtol=1e-4)
    assert_close(first, third, atol=0, rtol=0)
