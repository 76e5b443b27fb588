"""The base of every backbone, and the dense tower that most of them have."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from torch import Tensor, nn

from leanrec.backbones.fields import Fields
from leanrec.data.examples import Layout


@dataclass(frozen=True)
class Shape:
    """What sets a backbone's size."""

    layout: Layout
    dim: int
    hidden: tuple[int, ...]

    @property
    def fields(self) -> int:
        return len(self.layout.owners)


class Backbone(nn.Module):
    """Embedded fields in, `[batch]` logits out. It knows nothing of how they were embedded."""

    registry: ClassVar[dict[str, type["Backbone"]]] = {}
    name: ClassVar[str]
    has_linear: ClassVar[bool] = False
    """Whether each ID needs a linear weight."""
    has_vectors: ClassVar[bool] = True
    """Whether each ID needs a vector, so that `dim` applies."""
    has_hidden: ClassVar[bool] = True
    """Whether it has dense layers, so that `hidden` applies."""

    def __init_subclass__(cls, name: str) -> None:
        cls.name, Backbone.registry[name] = name, cls

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, fields: Fields) -> Tensor:
        raise NotImplementedError


class Tower(nn.Module):
    """Linear layers with ReLU between them, down to one number."""

    def __init__(self, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden[0])
        self.rest = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([*hidden, 1]))

    def finish(self, first: Tensor) -> Tensor:
        """`[batch]`, from the first layer's output, which it overwrites."""
        for layer in self.rest:
            first = layer(first.relu_())
        return first.squeeze(1).float()

    def forward(self, inputs: Fields | Tensor) -> Tensor:
        if isinstance(inputs, Fields):
            return self.finish(inputs.through(self.first))
        return self.finish(self.first(inputs))
