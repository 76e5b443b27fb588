"""`deepfm`: a factorisation machine plus a dense tower over the same vectors.

Guo et al., DeepFM: A Factorization-Machine based Neural Network for CTR Prediction, IJCAI 2017.
"""

from torch import Tensor

from leanrec.backbones.backbone import Shape, Terms
from leanrec.backbones.fields import Fields
from leanrec.backbones.mlp import MLP


class DeepFM(MLP, name="deepfm"):
    has_linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.terms = Terms(shape, pairwise=True)

    def forward(self, fields: Fields) -> Tensor:
        return self.terms(fields) + super().forward(fields)
