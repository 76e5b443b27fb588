"""Finding out whether a backbone is a simple sum, which kernels can train and score.

The backbone is not written again here. It is run once on symbols, and if it only adds up the linear
term, the pairwise term and one dense tower, its weights go to kernels that do the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.network import Head
from leanrec.storage.section import Tree


@dataclass(frozen=True)
class _Extra:
    """The fields' `products` or the `numbers` as a symbol, perhaps times a `matrix`."""

    kind: str
    matrix: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any, kwargs: Any = None
    ) -> "_Extra":
        if (
            function is not nn.functional.linear
            or args[0].matrix is not None
            or args[2] is not None
        ):
            return NotImplemented
        return replace(args[0], matrix=args[1])


@dataclass(frozen=True)
class Sum:
    """A value of the backbone, as a symbol. Any other operation on it raises TypeError."""

    linear: int = 0
    pairwise: int = 0
    layers: tuple[tuple[Tensor, Tensor], ...] = ()
    rectified: bool = False
    extra: _Extra | None = None
    """What is added to the first layer."""
    readout: Tensor | None = None

    def __add__(self, other: "Sum | _Extra") -> "Sum":
        if isinstance(other, _Extra):
            fits = len(self.layers) == 1 and not (self.rectified or self.extra)
            return replace(self, extra=other) if fits else NotImplemented
        towers = [one for one in (self, other) if one.layers]
        readouts = [one.readout for one in (self, other) if one.readout is not None]
        if len(towers) > 1 or len(readouts) > 1 or any(one.rectified for one in towers):
            return NotImplemented
        return Sum(
            self.linear + other.linear,
            self.pairwise + other.pairwise,
            self.layers + other.layers,
            extra=self.extra or other.extra,
            readout=next(iter(readouts), None),
        )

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
        given = args[0]
        if function is not nn.functional.linear or given.linear or given.pairwise:
            return NotImplemented
        if not given.rectified or given.readout is not None:
            return NotImplemented
        return Sum(layers=(*given.layers, args[1:]), extra=given.extra)


class _Symbols:
    """Stands in for `Fields`."""

    def __init__(self, has_numbers: bool) -> None:
        self.numbers = _Extra("numbers") if has_numbers else None

    def linear(self) -> Sum:
        return Sum(linear=1)

    def pairwise(self) -> Sum:
        return Sum(pairwise=1)

    def read_out(self, weights: Tensor) -> Sum:
        return Sum(readout=weights)

    def products(self) -> _Extra:
        return _Extra("products")

    def through(self, layer: nn.Linear) -> Sum:
        return Sum(layers=((layer.weight, layer.bias),))


def trace(backbone: Backbone, extras: bool = False) -> Sum | None:
    """What the backbone adds up, if it is a simple sum. Only scoring allows for `extras`."""
    try:
        whole = backbone(_Symbols(backbone.shape.layout.numbers > 0)) + Sum()
    except (AttributeError, TypeError):
        return None
    if whole.layers and len(whole.layers[-1][1]) != backbone.shape.outputs:
        return None
    weights = [part for layer in whole.layers for part in layer]
    weights += [whole.extra.matrix] if whole.extra else []
    # The kernels' tower has a hidden layer, and each of its weights is a parameter of its own.
    own = {id(weight) for weight in weights if isinstance(weight, nn.Parameter)}
    if len(whole.layers) == 1 or len(own) != len(weights) or (whole.extra and not extras):
        return None
    return whole


def describe_sum(head: Head) -> Tree | None:
    """A head's `sum` in a model file, which names each weight by its place among the parameters."""
    if (whole := trace(head.backbone, extras=True)) is None:
        return None
    places = {id(weight): at for at, weight in enumerate(head.parameters())}
    layers = [[places[id(part)] for part in layer] for layer in whole.layers]
    extra = {whole.extra.kind: places[id(whole.extra.matrix)]} if whole.extra else {}
    if whole.readout is not None:
        extra["readout"] = places[id(whole.readout)]
    return {"linear": whole.linear, "pairwise": whole.pairwise, "layers": layers, **extra}
