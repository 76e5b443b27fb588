"""`autoint`: layers of self-attention between the fields, `x' = relu(attention(x) + W x)`.

Song et al., AutoInt: Automatic Feature Interaction Learning via Self-Attentive Neural Networks,
CIKM 2019. `hidden` gives each layer's width. A layer of even width has two heads.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone, Shape, Terms
from leanrec.backbones.fields import Fields


class AutoInt(Backbone, name="autoint"):
    has_linear = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.settings["heads"] = [2 - width % 2 for width in shape.hidden]
        sizes = pairwise([shape.dim, *shape.hidden])
        self.layers = nn.ModuleList(nn.Linear(a, 4 * b, bias=False) for a, b in sizes)
        self.out = nn.Linear(shape.fields * shape.hidden[-1], shape.outputs, bias=False)
        self.terms = Terms(shape, pairwise=False)

    def forward(self, fields: Fields) -> Tensor:
        values = fields.stacked()
        for layer, heads in zip(self.layers, self.settings["heads"], strict=True):
            parts = layer(values).unflatten(2, (4, heads, -1)).permute(2, 0, 3, 1, 4)
            query, key, value, skip = parts.unbind()  # each [batch, heads, fields, width / heads]
            if query.is_cpu and query.dtype == torch.bfloat16:  # where the fused form is far slower
                mixed = (query @ key.mT).softmax(-1) @ value
            else:
                mixed = nn.functional.scaled_dot_product_attention(query, key, value, scale=1.0)
            values = (mixed + skip).relu().transpose(1, 2).flatten(2)
        return self.shape.shaped(self.out(values.flatten(1))) + self.terms(fields)
