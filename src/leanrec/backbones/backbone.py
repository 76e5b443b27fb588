"""The base of every backbone, and the dense tower that most of them have."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from leanrec.backbones.fields import Fields
from leanrec.errors import OptionError, choices
from leanrec.features.examples import Layout
from leanrec.host.registry import register
from leanrec.modelfile.encoder import RETRIEVER


@dataclass(frozen=True)
class Shape:
    """What sets a backbone's size."""

    layout: Layout
    dim: int
    hidden: tuple[int, ...]
    outputs: int = 1

    @property
    def fields(self) -> int:
        return len(self.layout.vocabs)

    def shaped(self, values: Tensor) -> Tensor:
        """`[batch, outputs]` as a backbone gives it."""
        return values.squeeze(1) if self.outputs == 1 else values


class Backbone(nn.Module):
    """Embedded fields in, raw outputs out. It does not know how they were embedded.

    It gives `[batch]`, or `[batch, outputs]` if there are several.
    """

    registry: ClassVar[dict[str, type["Backbone"]]] = {}
    name: ClassVar[str]
    has_linear: ClassVar[bool] = False
    """Whether each ID needs a linear weight."""
    has_vectors: ClassVar[bool] = True
    """Whether each ID needs a vector, so that `dim` applies."""
    has_hidden: ClassVar[bool] = True
    """Whether it has dense layers, so that `hidden` applies."""
    has_history: ClassVar[bool] = False
    """Whether it reads a history, which is then built from a log of events."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            register(Backbone.registry, name, cls, "backbone")

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.settings: dict[str, Any] = {}
        """Whatever bears on its output and does not show in its weights' shapes, for the file."""

    @classmethod
    def objection(cls, layout: Layout) -> str | None:
        """Why the backbone makes no sense for these fields, if it does not."""
        return None

    def forward(self, fields: Fields) -> Tensor:
        raise NotImplementedError


def backbone_named(name: str) -> type[Backbone]:
    """The backbone that `--model name` asks for."""
    if name not in Backbone.registry:
        raise OptionError(
            f"There is no model {name!r}. {choices(name, ['auto', RETRIEVER, *Backbone.registry])}"
        )
    return Backbone.registry[name]


class Terms(nn.Module):
    """The sum of the linear weights and, if it is `pairwise`, of each pair of fields' dot product.

    With several outputs, each has its own weight for each float of a row in those sums.
    """

    def __init__(self, shape: Shape, pairwise: bool) -> None:
        super().__init__()
        self.pairwise = pairwise
        self.readout = None
        if shape.outputs > 1:
            self.readout = nn.Parameter(self._first_readout(shape, pairwise))

    @staticmethod
    def _first_readout(shape: Shape, pairwise: bool) -> Tensor:
        """An output starts with a float of its own for a linear weight, while there are enough."""
        outputs = shape.outputs
        width = shape.dim + 1
        linear = torch.eye(outputs, width).flip(1)
        linear += torch.randn(outputs, width) * (0.05 if outputs <= width else width**-0.5)
        products = 1 + torch.randn(outputs, shape.dim * pairwise) / 2
        products[:, max(width - outputs, width // 2) :] = 0
        return torch.cat([linear, products], 1)

    def forward(self, fields: Fields) -> Tensor:
        if self.readout is not None:
            return fields.read_out(self.readout)
        return fields.linear() + fields.pairwise() if self.pairwise else fields.linear()


class Tower(nn.Module):
    """Linear layers with ReLU between them, from the fields side by side down to the outputs.

    `extra` more inputs can join the first layer.
    """

    def __init__(self, shape: Shape, extra: int = 0) -> None:
        super().__init__()
        self._shape = shape
        self.first = nn.Linear(shape.fields * shape.dim, shape.hidden[0])
        self.extra = nn.Linear(extra, shape.hidden[0], bias=False) if extra else None
        self.rest = nn.ModuleList(
            nn.Linear(*sizes) for sizes in pairwise([*shape.hidden, shape.outputs])
        )

    def forward(self, fields: Fields, extra: Tensor | None = None) -> Tensor:
        values = fields.through(self.first)
        if self.extra is not None:
            values = values + self.extra(extra)
        for layer in self.rest:
            values = layer(values.relu_())
        return self._shape.shaped(values).float()
