"""`fm`: `raw = sum of w_i + sum over i < j of v_i . v_j`.

Rendle, Factorization Machines, ICDM 2010.
"""

from torch import Tensor

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.fields import Fields


class FactorisationMachine(Backbone, name="fm"):
    has_linear = True
    has_hidden = False

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear() + fields.pairwise()
