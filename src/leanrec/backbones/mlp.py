"""`mlp`: a dense tower over the fields' vectors, side by side."""

from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields


class MLP(Backbone, name="mlp"):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.tower = Tower(shape, shape.layout.numbers)

    def forward(self, fields: Fields) -> Tensor:
        return self.tower(fields, fields.numbers)
