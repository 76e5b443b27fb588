"""`mlp`: a dense tower over the fields' vectors, side by side."""

from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields


class MLP(Backbone, name="mlp"):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.tower = Tower(shape.fields * shape.dim, shape.hidden)

    def forward(self, fields: Fields) -> Tensor:
        return self.tower(fields)
