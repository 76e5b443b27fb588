import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.nn import (
    HashedEmbedding,
    HybridEmbedding,
    QREmbedding,
    Rows,
    WeightedHashEmbedding,
)
from leanrec.nn.rows import summed
from leanrec.training.optimiser import FIRST_SQUARES, RowAdagrad
from leanrec.training.warm_start import Anchored

IDS = 5000
LAYERS = {
    "hash": lambda rows, width: HashedEmbedding(rows, width),
    "bloom": lambda rows, width: HashedEmbedding(rows, width, hashes=3),
    "hashemb": lambda rows, width: WeightedHashEmbedding(IDS, rows, width),
    "hybrid": lambda rows, width: HybridEmbedding(IDS // 3, rows, width),
    "qr": lambda rows, width: QREmbedding(IDS, rows, width),
}


def batches(width):
    random = torch.Generator().manual_seed(0)
    for step, size in enumerate((3000, 1, 700, 2100)):
        ids = torch.randint(IDS, (size,), generator=random)
        yield ids, torch.randn(size, width, generator=random), 1 - step / 5


def tables_of(layer):
    return [module for module in layer.modules() if isinstance(module, Rows)]


def dense_steps(layer):
    """Row-wise Adagrad and decay on every row, from autograd's gradient of ordinary parameters."""
    weights = [table.weight for table in tables_of(layer)]
    squares = [torch.full((len(weight), 1), FIRST_SQUARES) for weight in weights]
    for ids, grad, lr_scale in batches(layer.embedding_dim):
        found = torch.autograd.grad(layer(ids), weights, grad)
        for weight, own, gradient in zip(weights, squares, found, strict=True):
            rate = 0.2 * lr_scale / own.add_(gradient.square().mean(1, keepdim=True)).sqrt()
            weight.data = (weight.data - rate * gradient) * torch.exp(-0.1 * rate)
    return layer.state_dict()


def sparse_steps(layer, eager):
    optimisers = [RowAdagrad(table, rate=0.2, l2=0.1, eager=eager) for table in tables_of(layer)]
    for ids, grad, lr_scale in batches(layer.embedding_dim):
        for optimiser in optimisers:
            optimiser.lr_scale = lr_scale
        layer(ids).backward(grad)
        for optimiser in optimisers:
            optimiser.step()
    for optimiser in optimisers:
        optimiser.release()
    return layer.state_dict()


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (40, 1), (900, 17), (900, 16), (300_000, 35)])
@pytest.mark.parametrize("name", LAYERS)
def test_shared_rows_take_the_step_of_dense_adagrad(name, rows, width, eager):
    torch.manual_seed(0)
    layer = LAYERS[name](rows, width)
    wanted = dense_steps(copy.deepcopy(layer))
    assert_close(sparse_steps(layer, eager), wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("hashes", [1, 2])
def test_a_hashed_table_in_an_update_goes_on_from_its_old_rows(hashes, eager):
    layer = HashedEmbedding(50, 4, hashes=hashes)
    layer.table = Anchored(layer.table.weight.detach(), 5 * torch.rand(50), 1, False)
    layer.table.decay = 1
    assert_close(sparse_steps(copy.deepcopy(layer), eager), dense_steps(layer), atol=2e-4, rtol=0)


def test_a_learned_weight_of_zero_gets_its_gradient():
    table, weights = Rows(5, 3), torch.tensor([[0.0, 1.0]], requires_grad=True)
    wanted = table.weight.detach()[[2, 4]].sum(1)
    RowAdagrad(table, rate=1, l2=0, eager=True)
    summed(table, torch.tensor([[2, 4]]), weights).sum().backward()
    assert_close(weights.grad[0], wanted)


def test_a_table_is_read_once_a_step():
    table = Rows(5, 3)
    RowAdagrad(table, rate=1, l2=0, eager=True)
    table(torch.arange(3))
    with pytest.raises(RuntimeError, match="once per step"):
        table(torch.arange(3))


@pytest.mark.parametrize("width", [1, 5, 17])
def test_an_average_sees_decay_that_rows_have_not_caught_up_on(width):
    table, mean = Rows(2500, width, spread=1), torch.randn(2500, width)
    optimiser, before = RowAdagrad(table, rate=0.2, l2=0.5), mean.clone()
    for rows in np.random.default_rng(0).integers(2500, size=(3, 900)):
        table(torch.from_numpy(rows)).sum().backward()
        optimiser.step()
    optimiser.blend(mean, 0.3)
    optimiser.release()
    assert_close(mean, before.lerp(table.weight.detach(), 0.3))
