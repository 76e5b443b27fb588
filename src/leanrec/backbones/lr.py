"""`lr`: logistic regression, `raw = sum of w_i`."""

from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Terms
from leanrec.backbones.fields import Fields


class LogisticRegression(Backbone, name="lr"):
    has_linear = True
    has_vectors = False
    has_hidden = False

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.terms = Terms(shape, pairwise=False)

    def forward(self, fields: Fields) -> Tensor:
        return self.terms(fields)
