"""`pnn`: a dense tower over the fields' vectors and the dot product of each pair of them.

Qu et al., Product-based Neural Networks for User Response Prediction, ICDM 2016.
"""

import torch
from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields

_FEW_FIELDS = 4  # for which a batch of tiny matrix products is slower than multiplying the pairs


class ProductNetwork(Backbone, name="pnn"):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.tower = Tower(shape, shape.fields * (shape.fields - 1) // 2)

    def forward(self, fields: Fields) -> Tensor:
        vectors = fields.stacked()
        count = self.shape.fields
        left, right = torch.triu_indices(count, count, 1, device=vectors.device)
        if count <= _FEW_FIELDS:
            products = (vectors.index_select(1, left) * vectors.index_select(1, right)).sum(2)
        else:
            products = (vectors @ vectors.mT).flatten(1).index_select(1, left * count + right)
        return self.tower(fields, products)
