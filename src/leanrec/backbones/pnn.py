"""`pnn`: a dense tower over the fields' vectors and the dot product of each pair of them.

Qu et al., Product-based Neural Networks for User Response Prediction, ICDM 2016.
"""

from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields


class ProductNetwork(Backbone, name="pnn"):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.tower = Tower(shape, shape.fields * (shape.fields - 1) // 2)

    def forward(self, fields: Fields) -> Tensor:
        return self.tower(fields, fields.products())
