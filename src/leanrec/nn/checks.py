"""What every layer must do to be a drop-in embedding."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from leanrec.nn.bag import Bag
from leanrec.nn.layer import Layer

_IDS = 40


def require(condition: object, failure: str) -> None:
    """An assertion that `python -O` keeps."""
    if not condition:
        raise AssertionError(failure)


def _same(got: Any, wanted: Any, failure: str, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, msg=failure)


def _check_learning(layer: Layer, ids: Tensor) -> None:
    targets = torch.randn(_IDS, layer.embedding_dim)[ids]
    optimiser = torch.optim.Adam(layer.train().parameters(), lr=0.02)
    losses = []
    for _ in range(120):
        loss = nn.functional.mse_loss(layer(ids), targets)
        losses.append(loss.item())
        penalty = layer.penalty()
        optimiser.zero_grad()
        (loss if penalty is None else loss + 1e-3 * penalty).backward()
        optimiser.step()
    require(losses[-1] < 0.6 * losses[0], "a stock optimiser cannot fit it to random vectors")


def _check_copies(layer: Layer, fresh: Layer, ids: Tensor) -> None:
    copied = copy.deepcopy(layer)
    stream = io.BytesIO()
    wanted = layer.eval()(ids)
    torch.save(layer.state_dict(), stream)
    fresh.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    _same(fresh.eval()(ids), wanted, "its state_dict does not restore it")
    _same(copied.eval()(ids), wanted, "a deep copy differs")
    wide = copied.to(torch.float64)(ids)
    _same(wide, wanted.double(), "it does not follow .to()", 1e-3)
    for shape in ((), (0,), (5,), (2, 0, 3), (2, 3, 4)):
        picked = torch.randint(len(ids), shape)
        got = layer(ids[picked].int())
        _same(got, wanted[picked], f"IDs of shape {shape} go wrong")


def _gradients(layer: nn.Module, ids: Tensor) -> list[Tensor]:
    vectors = layer(ids).float()
    loss = (vectors * torch.linspace(-1, 1, vectors.numel()).view_as(vectors)).sum()
    return [vectors, *torch.autograd.grad(loss, list(layer.parameters()), materialize_grads=True)]


def _check_padding(layer: Layer) -> None:
    require(
        not any(part.any() for part in _gradients(layer, torch.tensor([3, 3]))), "padding learns"
    )
    vectors = layer.eval()(torch.tensor([1, 2]))
    bags = Bag(layer, "mean")
    wanted = torch.stack([vectors.mean(0), torch.zeros_like(vectors[0])])
    _same(bags(torch.tensor([[1, 3, 2], [3, 3, 3]])), wanted, "padding counts in a bag")


def check_embedding(make: Callable[..., Layer], backend: str = "aot_eager") -> None:
    """Check the layers that `make(padding_idx=...)` builds. Raises AssertionError on a fault.

    They must take the IDs below 40, in any shape; learn under a stock optimiser; and survive
    `state_dict`, `deepcopy`, `.to()`, autocast, bags and `torch.compile` with `backend`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = make(padding_idx=None)
        ids = torch.randint(_IDS, (200,))
        require(layer(ids[:1].repeat(8)).isfinite().all(), "a batch of one ID gives no vector")
        _check_learning(layer, ids)
        _check_copies(layer, make(padding_idx=None), ids)
        _check_padding(make(padding_idx=3))
        wanted = _gradients(layer.train(), ids)
        with torch.autocast("cpu", torch.bfloat16):
            half = _gradients(layer, ids)
        require(all(part.isfinite().all() for part in half), "autocast breaks its gradients")
        _same(half[0], wanted[0], "autocast changes its vectors", 0.3)
        torch.compiler.reset()
        compiled = _gradients(torch.compile(layer, backend=backend), ids)  # type: ignore[arg-type]
        _same(compiled, wanted, "compiling changes it", 2e-3)
