"""`gmf`: generalised matrix factorisation, `raw = w . (user * item)`.

He et al., Neural Collaborative Filtering, WWW 2017. A history's mean is added to the user.
"""

import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone, Shape
from leanrec.backbones.fields import Fields
from leanrec.features.examples import Layout


class GeneralisedFactorisation(Backbone, name="gmf"):
    has_hidden = False

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        several = shape.outputs > 1
        first = torch.randn(shape.dim, shape.outputs) if several else torch.ones(shape.dim)
        self.weight = nn.Parameter(first)
        self.item = shape.layout.histories[0][1] if shape.layout.histories else 1

    @classmethod
    def objection(cls, layout: Layout) -> str | None:
        if len(layout.vocabs) == 2 or (len(layout.vocabs) == 3 and len(layout.histories) == 1):
            return None
        return (
            f"it multiplies a user by an item, and there are {len(layout.vocabs)} fields: "
            "use fm, or --ignore the others"
        )

    def forward(self, fields: Fields) -> Tensor:
        vectors = [fields.vector(field) for field in range(self.shape.fields)]
        item = vectors.pop(self.item)
        return (sum(vectors[1:], vectors[0]) * item) @ self.weight
