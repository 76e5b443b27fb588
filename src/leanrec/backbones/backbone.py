"""The base of every backbone, and the dense tower that most of them have."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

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

    @property
    def fields(self) -> int:
        return len(self.layout.vocabs)


class Backbone(nn.Module):
    """Embedded fields in, `[batch]` raw outputs out. It does not know how they were embedded."""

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


class Tower(nn.Module):
    """Linear layers with ReLU between them, from the fields side by side down to one number.

    `extra` more inputs can join the first layer.
    """

    def __init__(self, shape: Shape, extra: int = 0) -> None:
        super().__init__()
        self.first = nn.Linear(shape.fields * shape.dim, shape.hidden[0])
        self.extra = nn.Linear(extra, shape.hidden[0], bias=False) if extra else None
        self.rest = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([*shape.hidden, 1]))

    def forward(self, fields: Fields, extra: Tensor | None = None) -> Tensor:
        values = fields.through(self.first)
        if self.extra is not None:
            values = values + self.extra(extra)
        for layer in self.rest:
            values = layer(values.relu_())
        return values.squeeze(1).float()
