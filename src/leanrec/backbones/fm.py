"""`fm`: `raw = sum of w_i + sum over i < j of v_i . v_j`.

Rendle, Factorization Machines, ICDM 2010.
"""

from torch import Tensor

from leanrec.backbones.backbone import Backbone, Shape, Terms
from leanrec.backbones.fields import Fields


class FactorisationMachine(Backbone, name="fm"):
    has_linear = True
    has_hidden = False

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.terms = Terms(shape, pairwise=True)

    def forward(self, fields: Fields) -> Tensor:
        return self.terms(fields)
