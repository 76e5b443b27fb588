"""A trained head as one kernel, where its backbone is a simple sum.

The backbone is not written again here. It is run once on symbols, and if it only adds up the linear
term, the pairwise term and one dense tower, its weights go to a kernel that does the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone
from leanrec.kernels.compiler.simd import WIDE


@dataclass(frozen=True)
class Sum:
    """A value of the backbone, as a symbol. Any other operation on it raises TypeError."""

    linear: int = 0
    pairwise: int = 0
    layers: tuple[tuple[Tensor, Tensor], ...] = ()
    rectified: bool = False

    def __add__(self, other: "Sum") -> "Sum":
        towers = [one for one in (self, other) if one.layers]
        if len(towers) > 1 or any(one.rectified or len(one.layers[-1][1]) > 1 for one in towers):
            return NotImplemented
        terms = self.linear + other.linear, self.pairwise + other.pairwise
        return Sum(*terms, self.layers + other.layers)

    def relu_(self) -> "Sum":
        return replace(self, rectified=True) if self.layers else NotImplemented

    def squeeze(self, dim: int) -> "Sum":
        return self

    def float(self) -> "Sum":
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any, kwargs: Any = None
    ) -> "Sum":
        if function is not nn.functional.linear or args[0] != Sum(0, 0, args[0].layers, True):
            return NotImplemented
        return Sum(layers=(*args[0].layers, args[1:]))


class _Symbols:
    """Stands in for `Fields`."""

    numbers = None

    def linear(self) -> Sum:
        return Sum(linear=1)

    def pairwise(self) -> Sum:
        return Sum(pairwise=1)

    def through(self, layer: nn.Linear) -> Sum:
        return Sum(layers=((layer.weight, layer.bias),))


def trace(backbone: Backbone) -> Sum | None:
    """What the backbone adds up, if it is a simple sum."""
    if backbone.shape.layout.numbers:
        return None
    try:
        whole = backbone(_Symbols()) + Sum()
    except (AttributeError, TypeError):
        return None
    # The kernels' tower has a hidden layer, and each of its weights is a parameter of its own.
    own = {id(part) for layer in whole.layers for part in layer if isinstance(part, nn.Parameter)}
    return whole if len(whole.layers) != 1 and len(own) == 2 * len(whole.layers) else None


class Fused(NamedTuple):
    """The arguments of `kernels.head.logits` that describe a head."""

    dim: int
    terms: np.ndarray
    widths: np.ndarray
    weights: np.ndarray


def _tiled(weight: Tensor, bias: Tensor) -> Tensor:
    lines = nn.functional.pad(torch.cat([bias[None], weight.T]), (0, -len(bias) % WIDE))
    return lines.unflatten(1, (-1, WIDE)).transpose(0, 1).flatten()


def fuse(backbone: Backbone, scale: float, bias: float) -> Fused | None:
    """`scale * backbone + bias`, if the kernel can work it out. The weights are copied."""
    if (whole := trace(backbone)) is None:
        return None
    hidden = [_tiled(*layer) for layer in whole.layers[:-1]]
    last = [part.flatten() for layer in whole.layers[-1:] for part in layer]
    return Fused(
        backbone.shape.dim,
        np.array([bias, scale * whole.linear, scale * whole.pairwise, scale]),
        np.array([len(own) for _, own in whole.layers], np.int64),
        torch.cat([*hidden, *last, torch.empty(0)]).detach().numpy(),
    )
