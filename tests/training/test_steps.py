import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from leanrec.backbones import Backbone, Network, Shape
from leanrec.backbones.network import Head
from leanrec.backbones.tracing import trace
from leanrec.dataset import bases
from leanrec.features.examples import Examples, Layout, Ragged
from leanrec.features.labels import Label
from leanrec.kernels.compiler.lowering import BFLOAT16
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.train import recurring
from leanrec.nn import Embedder, PrunedEmbedding, TableEmbedding
from leanrec.nn.basis import SharedVectors
from leanrec.nn.methods.gained import GainedTable
from leanrec.objectives import Binary, objective_for
from leanrec.ops import bags, hardware, project, sums
from leanrec.storage.keyindex import KeyIndex
from leanrec.training.fused import head
from leanrec.training.fused.head import FusedHeadStep
from leanrec.training.trainer import Trainer
from leanrec.training.warm_start import Anchored

SIZES, OWNERS = [3, 400, 40, 9, 2000], (0, 1, 1, 2, 3, 4, 4)


def network_of(model, dim, gained=False, anchored=False, hidden=(12, 6), lists=(), outputs=1):
    torch.manual_seed(0)
    kind, layout = (
        Backbone.registry[model],
        Layout(OWNERS, tuple(field in lists for field in range(len(OWNERS)))),
    )
    index = KeyIndex.build([np.arange(size - 1) for size in SIZES], [False] * len(SIZES))
    width = dim + kind.has_linear
    layer = GainedTable(index.starts, width, 1e9) if gained else TableEmbedding(index.rows, width)
    if anchored:
        layer.table = Anchored(layer.table.weight.detach(), 5 * torch.rand(index.rows), 1, True)
    head = Head(kind(Shape(layout, dim, hidden, outputs)))
    head.rescale(0.8, -0.3)
    return Network(Embedder(index, layer, 32), head)


def examples_of(network):
    random, starts = np.random.default_rng(0), network.embedder.index.starts
    fields = []
    for vocab, is_list in zip(OWNERS, network.layout.is_list, strict=True):
        lengths = random.integers(4, size=1000) if is_list else np.ones(1000, int)
        ids = random.integers(*starts[vocab : vocab + 2], lengths.sum()).astype(np.int32)
        fields.append(Ragged.of(ids, lengths) if is_list else ids)
    labels, weights = random.random((2, 1000), np.float32)
    if len(network.head.bias) > 1:
        labels = np.float32(
            [labels, random.integers(3, size=1000), random.poisson(1, 1000)]
        ).T.copy()
        labels[random.random(labels.shape) < 0.2] = np.nan
    return replace(Examples.of(network.layout, fields), labels=labels, weights=weights)


def objective_of(network):
    classes = Label(name="b", objective="multiclass", classes=("x", "y", "z"))
    count = Label(name="c", objective="poisson", mean=1, spread=1)
    return (
        objective_for((Label(name="a"), classes, count)) if len(network.head.bias) > 1 else Binary()
    )


def trained(network):
    trainer = Trainer(network, objective_of(network), rate=0.002, l2=0.3)
    for batch in examples_of(network).batches(301):
        trainer.step(batch, 0.9)
    squares = trainer.squares
    trainer.release()
    return dict(network.named_parameters()) | {"squares": squares}


def both(monkeypatch, network):
    """The weights after the kernels' steps, and after those of autograd."""
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    assert Trainer(copy.deepcopy(network), objective_of(network), 1, 1)._head_step
    fast = trained(copy.deepcopy(network))
    for module in (bags, head, sums, project):
        monkeypatch.setattr(module, "use_kernels", lambda tensor: False)
    return fast, trained(copy.deepcopy(network))


MODELS = [("lr", 0), ("fm", 1), ("fm", 16), ("deepfm", 21), ("wide-deep", 8), ("mlp", 17)]


@pytest.mark.parametrize("lists", [(), (2, 3)])
@pytest.mark.parametrize(("gained", "anchored"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(("model", "dim"), MODELS)
def test_the_direct_step_is_the_one_that_autograd_takes(
    monkeypatch, model, dim, gained, anchored, lists
):
    network = network_of(model, dim, gained, anchored, lists=lists)
    assert Trainer(copy.deepcopy(network), Binary(), 1, 1)._table_step
    assert_close(*both(monkeypatch, network), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model", "dim"), [("lr", 4), *MODELS[1:]])
def test_so_is_that_of_several_outputs(monkeypatch, model, dim):
    network = network_of(model, dim, gained=True, lists=(2, 3), outputs=5)
    assert_close(*both(monkeypatch, network), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("model", "dim"), [("lr", 0), ("deepfm", 21)])
def test_so_is_that_of_rows_that_share_vectors(monkeypatch, model, dim):
    network = network_of(model, dim)
    index, keys = network.embedder.index, np.arange(30)
    tags = Ragged.of(np.arange(45) % 4, keys % 2 + 1)
    shared = {
        1: bases.of_values(keys, [keys % 5, tags]),
        3: bases.of_buckets(np.ones(8), np.ones(8), 20),
    }
    network.embedder.layer = GainedTable(
        index.starts, dim + 1, 1e9, SharedVectors(index, shared, dim + 1)
    )
    assert Trainer(copy.deepcopy(network), Binary(), 1, 1)._table_step
    assert_close(*both(monkeypatch, network), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("searching", [True, False])
@pytest.mark.parametrize(("model", "dim"), MODELS)
def test_so_is_that_of_a_pruned_table(monkeypatch, model, dim, searching):
    network = network_of(model, dim)
    layer = network.embedder.layer = PrunedEmbedding(*network.embedder.layer.table.shape)
    layer.steer(0.6)
    if not searching:
        layer.rewind()
    assert Trainer(copy.deepcopy(network), Binary(), 1, 1)._table_step
    assert_close(*both(monkeypatch, network), atol=1e-4, rtol=1e-4)


def test_a_subclass_keeps_its_own_look_up():
    class Doubled(TableEmbedding):
        def lookup(self, ids):
            return 2 * super().lookup(ids)

    assert Doubled(3, 2).fused_lookup() is None


@pytest.mark.parametrize(("model", "dim"), MODELS)
def test_so_is_the_step_of_the_head_alone(monkeypatch, model, dim):
    monkeypatch.setattr("leanrec.training.trainer._fused_table_step", lambda *_: None)
    assert_close(*both(monkeypatch, network_of(model, dim)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("half", [False, True] if BFLOAT16 else [False])
@pytest.mark.parametrize("few", [0, 0.2, 1])
def test_the_towers_gradients_at_every_shape(monkeypatch, few, half):
    monkeypatch.setattr(recurring, "_LEAST_WORK", 0)
    monkeypatch.setattr(recurring, "_FEW", (few, few))
    for module in (sums, project):
        monkeypatch.setattr(module, "use_kernels", lambda tensor: False)
    random = np.random.default_rng(0)
    for dim in [*range(1, 36), 48, 64, 127, 128]:
        hidden = tuple(random.integers(1, 150, 1 + dim % 3).tolist())
        network = network_of("deepfm", dim, hidden=hidden)
        batch = examples_of(network).batch(np.arange(1 + (dim - 1) * 37 % 400))
        fields, weights = network.fields(batch), list(network.head.backbone.parameters())
        logits, labels = network.head(fields), torch.from_numpy(batch.labels)
        loss = binary_cross_entropy_with_logits(logits, labels, torch.from_numpy(batch.weights))
        wanted = torch.autograd.grad(
            loss * batch.size, [fields.matrix, network.head.bias, *weights]
        )
        ids = fields.index, fields.vocabs, fields.starts, dim
        summary = sums.summarise(fields.matrix, *ids, True, Workspace())
        head = FusedHeadStep(network.head, Binary(), dim, trace(network.head.backbone), half)
        found = sums.summary_grad(summary, head.step(summary, batch))
        found = [found, network.head.bias.grad, *(weight.grad for weight in weights)]
        for one, other in zip(found, wanted, strict=True):
            # Rounding to bfloat16 puts a few units on the other side of their ReLU.
            assert (one - other).norm() <= (0.15 if half else 1e-4) * other.norm() + 1e-5


def test_a_tower_that_shares_or_lacks_a_weight_is_left_to_autograd():
    backbone = network_of("mlp", 4, hidden=(6, 6, 6)).head.backbone
    assert trace(backbone)
    backbone.tower.rest[1].weight = backbone.tower.rest[0].weight
    assert trace(backbone) is None
    backbone = network_of("mlp", 4).head.backbone
    backbone.tower.first.bias = None
    assert trace(backbone) is None
