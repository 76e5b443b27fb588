"""`din`: each past item is weighted by how it bears on the target, `u = sum of a(h, t) * h`.

Zhou et al., Deep Interest Network for Click-Through Rate Prediction, KDD 2018. As there, the
weights are not normalised. The sum is divided by the root of the history's length, and the tower
gets `u` and `u * t` beside the fields.
"""

import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields
from leanrec.features.examples import Layout


class _Interest(nn.Module):
    """A dense layer on `[h, t, h * t]`. Its part for `t` is worked out once for each example."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.item = nn.Linear(2 * dim, width, bias=False)
        self.target = nn.Linear(dim, width)
        self.out = nn.Linear(width, 1)

    def forward(self, fields: Fields, history: int, target: Tensor) -> Tensor:
        items = fields.items(history)
        hidden = self.item(torch.cat([items.vectors, items.vectors * items.spread(target)], -1))
        weights = 1 + self.out((hidden + items.spread(self.target(target))).relu_())
        interest = items.sum(weights) * items.lengths.clamp(min=1).rsqrt()
        return torch.cat([interest, interest * target], 1)


class DeepInterest(Backbone, name="din"):
    has_history = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.pairs = shape.layout.histories
        width = min(shape.hidden[-1], 16)
        self.interests = nn.ModuleList(_Interest(shape.dim, width) for _ in self.pairs)
        self.tower = Tower(shape, 2 * shape.dim * len(self.pairs))

    @classmethod
    def objection(cls, layout: Layout) -> str | None:
        return None if layout.histories else "it attends to a history: give --history"

    def forward(self, fields: Fields) -> Tensor:
        interests = [
            interest(fields, history, fields.vector(target))
            for interest, (history, target) in zip(self.interests, self.pairs, strict=True)
        ]
        return self.tower(fields, torch.cat(interests, 1))
