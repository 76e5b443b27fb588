"""`lr`: logistic regression, `raw = sum of w_i`."""

from torch import Tensor

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.fields import Fields


class LogisticRegression(Backbone, name="lr"):
    has_linear = True
    has_vectors = False
    has_hidden = False

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear()
