"""`wide-deep`: logistic regression plus a dense tower.

Cheng et al., Wide & Deep Learning for Recommender Systems, DLRS 2016.
"""

from torch import Tensor

from leanrec.backbones.backbone import Shape, Terms
from leanrec.backbones.fields import Fields
from leanrec.backbones.mlp import MLP


class WideAndDeep(MLP, name="wide-deep"):
    has_linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.terms = Terms(shape, pairwise=False)

    def forward(self, fields: Fields) -> Tensor:
        return self.terms(fields) + super().forward(fields)
