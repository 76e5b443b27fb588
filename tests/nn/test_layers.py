"""The layers, as PyTorch users have them."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import leanrec.nn as lnn
from leanrec.dataset.graph import interest_graph
from leanrec.features.examples import Ragged
from leanrec.nn.methods import dhe
from leanrec.ops.muon import Muon

HISTORIES = np.random.default_rng(0).integers(38, size=(30, 6)).tolist()
LAYERS = {
    "table": partial(lnn.TableEmbedding, 40, 6),
    "local": partial(lnn.LocalEmbedding, 40),
    "hash": partial(lnn.HashedEmbedding, 200, 6),
    "bloom": partial(lnn.HashedEmbedding, 50, 6, hashes=3),
    "hashemb": partial(lnn.WeightedHashEmbedding, 40, 30, 6),
    "hybrid": partial(lnn.HybridEmbedding, 10, 40, 6),
    "qr": partial(lnn.QREmbedding, 40, 25, 6),
    "robe": partial(lnn.RandomOffsetEmbedding, 900, 7),
    "tt": partial(lnn.TensorTrainEmbedding, 40, 7, rank=4, slices=9),
    "pq": partial(lnn.ProductQuantizedEmbedding, 40, 6, choices=4 + 12 * (torch.arange(40) % 2)),
    "darts": partial(lnn.MixedSizeEmbedding, torch.arange(40) ** 2, 6),
    "magnitude": partial(lnn.MaskedEmbedding, 40, 6),
    "pep": partial(lnn.PrunedEmbedding, 40, 6),
    "pep global": partial(lnn.PrunedEmbedding, 40, 6, granularity="global"),
    "dhe": partial(lnn.DeepHashEmbedding, 6, hashes=64, width=40, depth=2),
    "dhe with a head": partial(
        lnn.DeepHashEmbedding, 6, 33, 24, 2, code="gaussian", num_embeddings=9
    ),
    "gcn": partial(lnn.ResidualEmbedding.from_histories, HISTORIES, 40, 6),
    "attention": partial(
        lnn.ResidualEmbedding.from_histories, HISTORIES, 40, 6, aggregate="attention"
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_drop_in(name):
    lnn.check_embedding(LAYERS[name])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_another_type_and_ignore_the_default_one(name, dtype):
    def outcome(layer):
        vectors = layer(ids)
        weights = list(layer.parameters())
        return vectors, torch.autograd.grad(vectors.sum(), weights, materialize_grads=True)

    torch.manual_seed(0)
    layer, ids = LAYERS[name](), torch.arange(128) % 40
    wanted = outcome(layer)
    vectors, gradients = outcome(copy.deepcopy(layer).to(dtype))
    assert vectors.dtype == dtype and all(gradient.isfinite().all() for gradient in gradients)
    assert (vectors - wanted[0]).norm() <= 0.05 * wanted[0].norm()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            assert_close(outcome(layer)[0], wanted[0], atol=5e-3, rtol=0)
        assert outcome(LAYERS[name]())[0].dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_check_catches_state_that_is_not_saved():
    class Forgetful(lnn.TableEmbedding):
        def __init__(self, padding_idx):
            super().__init__(40, 6, padding_idx)
            self.noise = torch.randn(6)

        def lookup(self, ids):
            return super().lookup(ids) + self.noise

    with pytest.raises(AssertionError, match="state_dict"):
        lnn.check_embedding(Forgetful)


def test_the_example_of_a_new_method_runs():
    path = Path(__file__).parents[2] / "examples" / "own_method.py"
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert "lowrank:rank=2" in result.stdout


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_pytorch(mode):
    layer, reference = (
        lnn.TableEmbedding(9, 4, padding_idx=-1),
        nn.EmbeddingBag(9, 4, mode=mode, padding_idx=-1),
    )
    reference.weight = layer.table.weight
    ids, offsets = torch.tensor([1, 8, 2, 2, 5, 8]), torch.tensor([0, 3, 3, 5])
    assert_close(lnn.Bag(layer, mode)(ids, offsets), reference(ids, offsets))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_layer_runs_in_data_loader_workers():
    layer, batches = LAYERS["dhe"]().eval().requires_grad_(False), torch.arange(12).view(3, 4)
    wanted = layer(batches)
    loader = torch.utils.data.DataLoader(batches, None, num_workers=1, collate_fn=layer)
    assert_close(torch.stack(list(loader)), wanted)


@pytest.mark.parametrize("code", ["uniform", "gaussian"])
@pytest.mark.parametrize("first", [0, 2**63 - 4096, -(2**63) + 2])
def test_dhe_codes_of_sequential_keys(code, first):
    codes = lnn.DeepHashEmbedding(4, width=4, code=code).encode(first + torch.arange(4095))
    assert len(codes.unique(dim=0)) == 4095  # uniqueness
    # Equal similarity: neighbouring keys are no closer than distant ones, and no pair is close.
    spread = 3**-0.5 if code == "uniform" else 1
    distances = torch.cdist(codes[:1000], codes[:1000]) / (spread * 2048**0.5)
    assert 0.85 < distances[~torch.eye(1000, dtype=bool)].min() < distances.max() < 1.15
    for gap in (1, 2, 512):
        assert distances.diagonal(gap).mean() == pytest.approx(1, abs=0.005)
    # Entropy: every dimension is as spread as its distribution allows.
    quantiles = (codes + 1) / 2 if code == "uniform" else torch.special.ndtr(codes)
    shares = nn.functional.one_hot((quantiles * 16).long().clamp(max=15)).float().mean(0)
    assert (-shares * shares.log2()).sum(1).min() > 3.98


@pytest.mark.parametrize("width", [1, 16, 37])
def test_dhe_on_distinct_ids_equals_the_plain_network_on_the_whole_batch(width):
    torch.manual_seed(0)
    layer, ids = lnn.DeepHashEmbedding(5, 32, width, 3), torch.randint(30, (300,)) ** 2 // 40
    steps = [step for linear in layer.layers for step in (linear, nn.BatchNorm1d(width), nn.Mish())]
    plain = copy.deepcopy(nn.Sequential(*steps, layer.last))
    fast, wanted, push = layer(ids), plain(layer.encode(ids)), torch.randn(300, 5)
    assert_close(fast, wanted, atol=1e-4, rtol=1e-3)
    fast.backward(push), wanted.backward(push)
    for own, other in ((layer.layers[0], plain[0]), (layer.norms[1], plain[4])):
        assert_close(
            [p.grad for p in own.parameters()],
            [p.grad for p in other.parameters()],
            atol=3e-3,
            rtol=3e-3,
        )
    assert_close(layer.norms[2].running_var, plain[7].running_var, atol=1e-3, rtol=1e-2)
    assert_close(layer.folded()(ids), layer.eval()(ids))


def test_dhe_takes_side_features():
    layer = lnn.DeepHashEmbedding(5, 16, 8, 1, side_dim=3).eval()
    vectors = layer(torch.tensor([[7, 7, 7]]), torch.eye(3)[None, [0, 0, 1]])[0]
    assert torch.allclose(vectors[0], vectors[1]) and not torch.allclose(vectors[0], vectors[2])
    with pytest.raises(ValueError, match="3 side features"):
        layer(torch.tensor([7]))


@pytest.mark.parametrize("granularity", ["global", "dimension", "feature", "feature-dimension"])
def test_pep_follows_its_formula_steers_and_rewinds(granularity):
    torch.manual_seed(0)
    layer, ids = lnn.PrunedEmbedding(200, 8, granularity=granularity), torch.arange(200)
    values, s = layer.table.weight, getattr(layer.s, "weight", layer.s)
    initial = values.detach().clone()
    values.data.normal_(0, 0.3), s.data.normal_()
    layer.steer(0.25)
    got, wanted = layer(ids), values.sign() * (values.abs() - (s + layer.offset).sigmoid()).relu()
    push = torch.randn(200, 8) * ((values.abs() - (s + layer.offset).sigmoid()).abs() > 1e-5)
    assert_close(got, wanted)
    assert_close(
        torch.autograd.grad(got, [values, s], push), (push, *torch.autograd.grad(wanted, s, push))
    )
    assert (got != 0).float().mean().item() == pytest.approx(0.25, abs=0.002)
    layer.rewind()
    (fresh := lnn.PrunedEmbedding(200, 8, granularity=granularity)).load_state_dict(
        layer.state_dict()
    )
    assert (fresh(ids) != initial * (got.abs() > 1e-6)).sum() <= 1


def graph(histories, items):
    ragged = Ragged.of(np.concatenate(histories), np.array([len(history) for history in histories]))
    neighbours, counts = interest_graph(ragged, items, neighbours=items)
    dense = np.zeros((items, items))
    np.add.at(dense, (np.arange(items)[:, None], neighbours), counts)
    return dense


def test_the_graph_counts_each_event_once_however_rows_repeat_and_cut_it():
    users = np.random.default_rng(0).permutation(90).reshape(3, 30)
    users[1, 10:12] = users[0, 20:22]
    wanted = np.zeros((90, 90))
    for gap in (1, 2):
        np.add.at(wanted, (users[:, gap:], users[:, :-gap]), 1)
    rows = [user[max(end - 12, 0) : end] for user in users for end in range(31) for _ in range(2)]
    assert np.array_equal(graph(rows, 90), wanted + wanted.T)


@pytest.mark.parametrize("aggregate", ["average", "gcn", "attention"])
def test_residual_follows_its_formula_and_folds(aggregate):
    layer = lnn.ResidualEmbedding.from_histories(
        HISTORIES, 40, 6, aggregate=aggregate, neighbours=40
    )
    counts, central, residual = (
        torch.tensor(graph(HISTORIES, 40)).float(),
        layer.central.weight,
        layer.residual.weight,
    )
    roots = counts.sum(1).clamp(min=1).sqrt()
    scores = {
        "average": 1.0 * (counts > 0),
        "attention": (central @ central.T).exp() * (counts > 0),
    }
    weights = (
        counts / roots / roots[:, None]
        if aggregate == "gcn"
        else nn.functional.normalize(scores[aggregate], 1)
    )
    assert_close(layer(torch.arange(40)), weights @ central + residual)
    assert_close(layer.penalty(), 0.006 * residual[counts.any(1)].square().sum())
    assert_close(layer.folded()(torch.arange(40)), weights @ central + residual)


def test_a_layer_leaves_the_callers_thread_count_alone():
    script = (
        "import torch; from leanrec.nn import DeepHashEmbedding; torch.set_num_threads(1);"
        "from leanrec.kernels.compiler.jit import thread_count;"
        "DeepHashEmbedding(4, 8, 8, 1)(torch.arange(9));"
        "print(torch.get_num_threads(), thread_count())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1 1\n"


def test_padding_a_dhe_batch_changes_neither_vectors_nor_gradients(monkeypatch):
    ids, found = torch.arange(1001).repeat_interleave(torch.arange(1001) % 3 + 1), []
    assert len(dhe.padded(ids.unique())) > 1001
    for pad in (dhe.padded, lambda values: values):
        monkeypatch.setattr(dhe, "padded", pad)
        torch.manual_seed(0)
        layer = dhe.DeepHashEmbedding(4, hashes=32, width=16, depth=2)
        (vectors := layer(ids)).square().mean().backward()
        found.append([vectors, *(weight.grad for weight in layer.parameters()), *layer.buffers()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_steps_along_the_gradients_singular_vectors_and_evens_their_lengths(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = nn.Parameter(torch.zeros(shape))
    matrix.grad = left * torch.logspace(2, 0, 6) @ right
    Muon([matrix], 0.1).step(0.5)
    lengths = left.T @ matrix.detach() @ right.T / -0.05
    assert_close(lengths, lengths.diag().diag(), atol=1e-3, rtol=0)
    assert ((lengths.diag() > 0.6) & (lengths.diag() < 1.25)).all() and matrix.grad is None
