"""A whole model, defined once for training and prediction: IDs to vectors to a raw output."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.fields import Fields, arrange
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE
from leanrec.distributed.sharding import ShardIndex, world_of
from leanrec.features.examples import Batch, Examples
from leanrec.host import paging
from leanrec.host.torch_defaults import usual_defaults
from leanrec.kernels.data.batches import decode
from leanrec.kernels.forward import head as head_kernels
from leanrec.nn.embedder import Embedder
from leanrec.nn.mixed import Mixed
from leanrec.nn.side import Side
from leanrec.ops import bags
from leanrec.ops.distinct import distinct
from leanrec.ops.tensors import array, empty
from leanrec.storage.keyindex import KeyIndex

_BATCH = 8192


class Head(nn.Module):
    """A backbone, its bias, and the scale that calibration sets."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.bias = nn.Parameter(torch.zeros(backbone.shape.outputs))
        self.scale = nn.Parameter(torch.ones(backbone.shape.outputs), requires_grad=False)

    def forward(self, fields: Fields) -> Tensor:
        return torch.addcmul(self.bias, self.backbone(fields), self.scale)

    def rescale(self, scale: Any, shift: Any) -> None:
        """From now on give `scale * raw + shift`. Each is a number, or one for each output."""
        scale, shift = (torch.as_tensor(one).to(self.bias) for one in (scale, shift))
        self.scale.detach().mul_(scale)
        self.bias.detach().mul_(scale).add_(shift)


class Network(nn.Module):
    """Takes batches of keys, of codes if it is `keyed`, and otherwise of its int32 rows."""

    def __init__(self, embedder: Embedder | Mixed, head: Head, side: Side | None = None) -> None:
        super().__init__()
        self.embedder = embedder
        self.head = head
        self.side = side
        self.layout = head.backbone.shape.layout
        self.dim = head.backbone.shape.dim
        self.kernel_head: head_kernels.Head | None = None
        """Once the head has stopped changing, it can be given the form that one kernel scores."""

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    @property
    def keyed(self) -> bool:
        return self.embedder.keyed or self.side is not None

    @property
    def index(self) -> KeyIndex | None:
        """The one index in which every key is found as it is given, if there is one."""
        embedder = self.embedder
        return embedder.index if isinstance(embedder, Embedder) and not self.side else None

    def ids_of(self, vocabulary: Vocabulary) -> np.ndarray:
        """What it takes for each of the vocabulary's codes: rows if it can, and otherwise keys."""
        if isinstance(self.index, ShardIndex):
            return self.index.ids(vocabulary.keys, vocabulary.starts)
        if self.index and not self.keyed:
            return vocabulary.rows(self.index).astype(np.int32)
        return vocabulary.keys

    def embed(self, keys: Tensor, starts: np.ndarray, counts: Tensor | None = None) -> Tensor:
        """The vectors of keys whose vocabularies begin at `starts`."""
        side = None
        if self.side is not None:
            side, keys = self.side(keys, starts)
        return self.embedder(keys, starts, counts, side)

    def fields(self, batch: Batch) -> Fields:
        """The batch's fields."""
        device = self.device
        ids = torch.from_numpy(batch.ids).to(device)
        values, starts, inverse = distinct(ids, batch.starts[self.layout.first_fields])
        counts = torch.bincount(inverse) if self.training and self.embedder.costly else None
        if batch.codes:
            keys, found = both = np.empty((2, len(values)), np.int64)
            decode(values.cpu().numpy(), starts, *batch.codes, both)
            values = torch.from_numpy(keys).to(device)
            if self.index:
                matrix = self.embedder(values, starts, counts, None, found)
            else:
                matrix = self.embed(values, starts, counts)
        elif ids.dtype == torch.int32:
            matrix = self.embedder(values, None)
        else:
            matrix = self.embed(values, starts, counts)
        numbers = None if batch.numbers is None else torch.from_numpy(batch.numbers).to(device)
        index, vocabs, starts, lists = arrange(self.layout, batch, starts, inverse)
        if lists:
            matrix = torch.cat([matrix, *(bags.pool(matrix, *own) for own in lists.values())])
        return Fields(matrix, index, vocabs, starts, self.dim, lists, numbers)

    def forward(self, batch: Batch) -> Tensor:
        fields = self.fields(batch)
        if not self.kernel_head:
            return self.head(fields)
        numbers = head_kernels.NO_NUMBERS if batch.numbers is None else batch.numbers
        out = empty(batch.size, len(self.head.bias))
        matrix, index = array(fields.matrix), array(fields.index)
        head_kernels.score(matrix, index, numbers, self.kernel_head, out.numpy())
        return out.squeeze(1)

    def raw(self, examples: Examples) -> np.ndarray:
        """float32 raw outputs, never computed in a lower precision."""
        paging.release()  # before and after, since the rows may read all of a paged table
        parts = []
        with usual_defaults(), torch.no_grad():
            for batch in (world_of(self.index) or SINGLE).in_step(examples.batches(_BATCH)):
                if batch is None:  # other ranks still need this one's rows
                    self.embedder(empty(0, dtype=torch.int64), None)
                else:
                    parts.append(self(batch).cpu().numpy())
        paging.release()
        return np.concatenate(parts) if parts else empty(0, len(self.head.bias)).squeeze(1).numpy()
