"""Muon: momentum with orthogonalised steps, which move every direction of a matrix alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.9


def orthogonalised(step: Tensor) -> Tensor:
    """`step` with its singular values pushed towards 1, by a Newton-Schulz iteration.

    `torch.optim.Muon` does this in bfloat16, which many processors only emulate.
    """
    if len(step) > step.shape[1]:
        return orthogonalised(step.T).T
    step = step / (step.norm() + 1e-30)
    for _ in range(5):
        gram = step @ step.T
        step = step.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), step, beta=3.4445)
    return step


class Muon:
    """For hidden matrices that must memorise IDs, which they do far faster than under Adam."""

    def __init__(self, matrices: Sequence[Tensor], rate: float) -> None:
        self._matrices = list(matrices)
        self._rate = rate
        self._momenta = [torch.zeros_like(matrix) for matrix in matrices]

    def state(self) -> list[Tensor]:
        """Views of all that it holds beside the weights."""
        return self._momenta

    def step(self, lr_scale: float) -> None:
        """Apply and clear the gradients, at `lr_scale` times the learning rate."""
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            if (grad := matrix.grad) is not None:
                ahead = grad.lerp(momentum.lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)
                matrix.detach().sub_(orthogonalised(ahead), alpha=lr_scale * self._rate)
                matrix.grad = None
