"""Bags of IDs over any layer, called as `torch.nn.EmbeddingBag` is."""

from typing import Literal

import torch
from torch import Tensor, nn

from leanrec.nn.layer import Layer


class Bag(nn.Module):
    """Pools `[bags, length]` IDs, or flat IDs with each bag's start in `offsets`.

    The layer's `padding_idx` is left out of a bag, and an empty bag gives zeros.
    """

    def __init__(self, layer: Layer, mode: Literal["sum", "mean", "max"] = "mean") -> None:
        super().__init__()
        self.layer = layer
        self.mode = mode

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        vectors = self.layer(ids).reshape(-1, self.layer.embedding_dim)
        places = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
        if self.layer.padding_idx is not None:
            places = places.masked_fill(ids == self.layer.padding_idx, 0)
        return nn.functional.embedding_bag(
            places,
            nn.functional.pad(vectors, (0, 0, 1, 0)),
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            padding_idx=0,
        )
