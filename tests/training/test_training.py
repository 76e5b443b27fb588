import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.nn import Rows
from leanrec.ops import hardware
from leanrec.training.optimiser import FIRST_SQUARES, AdamW, RowAdagrad
from leanrec.training.trainer import Trainer


@pytest.mark.parametrize("eager", [False, True])
def test_lazy_decay_equals_decaying_every_row_at_every_step(eager):
    torch.manual_seed(0)
    table = Rows(30, 5, spread=1)
    dense, squares = table.weight.detach().clone(), torch.full((30, 1), FIRST_SQUARES)
    optimiser = RowAdagrad(table, rate=0.2, l2=0.1, eager=eager)
    for step in range(40):
        rows, targets, lr_scale = torch.randint(25, (6,)), torch.randn(6, 5), 1 - step / 50
        optimiser.lr_scale = lr_scale
        (table(rows) - targets).square().sum().backward()
        optimiser.step()
        grad = torch.zeros(30, 5).index_add(0, rows, 2 * (dense[rows] - targets))
        squares += grad.square().mean(1, keepdim=True)
        rate = 0.2 * lr_scale / squares.sqrt()
        dense = (dense - rate * grad) * torch.exp(-0.1 * rate)
    optimiser.release()
    assert_close(table.weight.detach(), dense)


def test_epochs_are_exact(monkeypatch, quick, log, fresh):
    sizes, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda self, batch, lr_scale: sizes.append(batch.size) or step(self, batch, lr_scale),
    )
    quick(log, valid=fresh, embedding="table", epochs=3, batch_size=300)
    assert (sum(sizes), max(sizes) <= 300) == (3 * len(log), True)


def test_bfloat16_trains_as_well_and_prediction_stays_float32(
    monkeypatch, quick, model, log, fresh
):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    half = quick(log, valid=fresh, budget="6KB")
    assert half.metrics["auc"] == pytest.approx(model.metrics["auc"], abs=0.005)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = half.predict(fresh)
    assert np.array_equal(under_autocast, half.predict(fresh))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_trained_on_a_gpu_scores_the_same_on_the_processor(quick, log, fresh, tmp_path):
    import leanrec

    model = quick(log, valid=fresh, budget="6KB", device="cuda", out=tmp_path / "model")
    assert model.metrics["auc"] > 0.85
    on_cpu = leanrec.load(tmp_path / "model", device="cpu").predict(fresh)
    np.testing.assert_allclose(model.predict(fresh), on_cpu, atol=1e-4)


def test_the_dense_optimiser_is_pytorchs_adamw():
    torch.manual_seed(0)
    ours, theirs = (weight.clone().requires_grad_() for weight in torch.randn(4, 3).repeat(2, 1, 1))
    optimisers = AdamW([ours], 0.1, 0.2), torch.optim.AdamW([theirs], 0.05, weight_decay=0.2)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(4, 3)
        optimisers[0].step(0.5), optimisers[1].step()
    assert_close(ours, theirs)
