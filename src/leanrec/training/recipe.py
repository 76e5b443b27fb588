"""Every choice that one fit needs."""

from pydantic import BaseModel, ConfigDict, Field

from leanrec.backbones import Backbone, Shape
from leanrec.backbones.network import Head
from leanrec.data.examples import Layout
from leanrec.errors import OptionError, choices
from leanrec.nn.method import Method, parse_method
from leanrec.options import Width


def backbone_named(name: str) -> type[Backbone]:
    """The backbone that `--model name` asks for."""
    if name not in Backbone.registry:
        raise OptionError(
            f"There is no model {name!r}. {choices(name, ['auto', *Backbone.registry])}"
        )
    return Backbone.registry[name]


class Recipe(BaseModel):
    """The fields are those of `TrainOptions`, with nothing left open."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    embedding: str
    dim: int = Field(ge=0, le=1024)
    hidden: tuple[Width, ...] = Field(max_length=16)
    batch_size: int
    min_count: int
    lr: float
    l2: float
    epochs: int | None = None

    @property
    def method(self) -> Method:
        return parse_method(self.embedding)

    @property
    def width(self) -> int:
        """Floats per ID."""
        return self.dim + backbone_named(self.model).has_linear

    def head(self, layout: Layout) -> Head:
        """An untrained backbone."""
        return Head(backbone_named(self.model)(Shape(layout, self.dim, self.hidden)))

    def __str__(self) -> str:
        dim = f", dim {self.dim}" if self.dim else ""
        hidden = f", hidden {','.join(map(str, self.hidden))}" if self.hidden else ""
        return f"{self.model}{dim}{hidden}, l2 {self.l2:g}"
