"""`dcn`: cross layers, `x' = x0 * (U V x + b) + x`, beside a dense tower.

Wang et al., DCN V2: Improved Deep & Cross Network and Practical Lessons for Web-scale Learning to
Rank Systems, WWW 2021. This is its parallel, low-rank form, at the rank of the last hidden layer.
"""

from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone, Shape, Tower
from leanrec.backbones.fields import Fields

_CROSSES = 2


class DeepAndCross(Backbone, name="dcn"):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = shape.fields * shape.dim
        rank = min(shape.hidden[-1], width)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(_CROSSES)
        )
        self.out = nn.Linear(width, shape.outputs, bias=False)
        self.tower = Tower(shape)

    def forward(self, fields: Fields) -> Tensor:
        first = crossed = fields.flat()
        for cross in self.crosses:
            crossed = crossed.addcmul(first, cross(crossed))
        return self.shape.shaped(self.out(crossed)) + self.tower(fields)
