"""A whole model, defined once for training and prediction: IDs to vectors to a logit."""

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.fields import Fields
from leanrec.data.examples import Batch, Examples
from leanrec.kernels import bags
from leanrec.kernels.distinct import distinct
from leanrec.nn.embedder import Embedder

_SCORING_BATCH = 8192


class Head(nn.Module):
    """A backbone, its bias, and the scale that calibration sets."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.bias = backbone, nn.Parameter(torch.zeros(1))
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, fields: Fields) -> Tensor:
        return torch.addcmul(self.bias, self.backbone(fields), self.scale)

    def rescale(self, scale: float, shift: float) -> None:
        """From now on give `scale * logit + shift`."""
        self.scale.detach().mul_(scale)
        self.bias.detach().mul_(scale).add_(shift)


class Network(nn.Module):
    """Takes batches of keys or, if the embedder reads no keys, int32 batches of its rows."""

    def __init__(self, embedder: Embedder, head: Head) -> None:
        super().__init__()
        self.embedder, self.head = embedder, head
        self.layout, self.dim = head.backbone.shape.layout, head.backbone.shape.dim
        self._owners = np.array(self.layout.owners)

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, np.ndarray, Tensor]:
        """The distinct IDs, their vectors, each vocabulary's start, and each occurrence's place."""
        ids = torch.from_numpy(batch.ids).to(self.device)
        values, starts, inverse = distinct(ids, batch.starts[self.layout.first_fields])
        if ids.dtype == torch.int32:
            return values, self.embedder.layer.lookup(values, values).float(), starts, inverse
        return values, self.embedder(values, starts).float(), starts, inverse

    def fields(self, batch: Batch, matrix: Tensor, starts: np.ndarray, inverse: Tensor) -> Fields:
        """The batch's fields. The mean of each list becomes one more row of the matrix."""
        if not batch.offsets:
            index = inverse.view(len(self._owners), batch.size)
            return Fields(matrix, index, self._owners, starts, self.dim, {})
        index_rows, owners = (
            list(inverse.split(np.diff(batch.starts).tolist())),
            self._owners.copy(),
        )
        means, lists = [], {}
        for field, bounds in zip(self.layout.lists.tolist(), batch.offsets, strict=True):
            lists[field] = index_rows[field], torch.from_numpy(bounds).to(self.device)
            means.append(bags.mean(matrix, *lists[field]))
            owners[field], starts = len(starts) - 1, np.append(starts, starts[-1] + batch.size)
            index_rows[field] = torch.arange(*starts[-2:], dtype=torch.int32, device=self.device)
        index = torch.stack(index_rows)
        return Fields(torch.cat([matrix, *means]), index, owners, starts, self.dim, lists)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.fields(batch, *self.embed(batch)[1:]))

    def logits(self, examples: Examples) -> np.ndarray:
        """float32 logits, never computed in a lower precision."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            parts = [self(batch).cpu().numpy() for batch in examples.batches(_SCORING_BATCH)]
        return np.concatenate([np.empty(0, np.float32), *parts])
