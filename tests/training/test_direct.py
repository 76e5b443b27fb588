import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.backbones import Backbone, Network, Shape
from leanrec.backbones.network import Head
from leanrec.data.examples import Examples, Layout
from leanrec.nn import Embedder, TableEmbedding
from leanrec.nn.gained import GainedTable
from leanrec.storage.keyindex import KeyIndex
from leanrec.training import hardware
from leanrec.training.carry import Anchored
from leanrec.training.direct import Direct
from leanrec.training.trainer import Trainer

SIZES, OWNERS = [3, 400, 40, 9, 2000], (0, 1, 1, 2, 3, 4, 4)


def network_of(model, dim, gained, anchored):
    torch.manual_seed(0)
    kind, layout = Backbone.registry[model], Layout(OWNERS, (False,) * len(OWNERS))
    index = KeyIndex.build([np.arange(size - 1) for size in SIZES], [False] * len(SIZES))
    width = dim + kind.has_linear
    layer = GainedTable(index.starts, width, 1e9) if gained else TableEmbedding(index.rows, width)
    if anchored:
        layer.table = Anchored(layer.table.weight.detach(), 5 * torch.rand(index.rows), 1, True)
    head = Head(kind(Shape(layout, dim, (12, 6))))
    head.rescale(0.8, -0.3)
    return Network(Embedder(index, layer, 32), head)


def trained(network):
    random, starts = np.random.default_rng(0), network.embedder.index.starts
    ids = np.stack([random.integers(*starts[v : v + 2], 1000) for v in OWNERS], 1).astype(np.int32)
    labels, weights = random.random((2, 1000), np.float32)
    trainer = Trainer(network, rate=0.002, l2=0.3)
    for batch in Examples(network.layout, ids, [], labels, weights).batches(301):
        trainer.step(batch, 0.9)
    squares = trainer.squares
    trainer.release()
    return network.state_dict() | {"squares": squares}


@pytest.mark.parametrize(("gained", "anchored"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(
    ("model", "dim"),
    [("lr", 0), ("fm", 1), ("fm", 16), ("deepfm", 21), ("wide-deep", 8), ("mlp", 17), ("dcn", 4)],
)
def test_the_direct_step_is_the_one_that_autograd_takes(monkeypatch, model, dim, gained, anchored):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    network = network_of(model, dim, gained, anchored)
    assert Trainer(copy.deepcopy(network), 1, 1)._direct
    direct = trained(copy.deepcopy(network))
    monkeypatch.setattr(Direct, "of", lambda *_: None)
    assert_close(direct, trained(network), atol=2e-5, rtol=1e-4)
