"""A whole model, defined once for training and prediction: IDs to vectors to a logit."""

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones.backbone import Backbone
from leanrec.backbones.fields import Fields, arrange
from leanrec.backbones.fused import Fused, fuse
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.features.examples import Batch, Examples
from leanrec.host.torch_defaults import usual_defaults
from leanrec.kernels.data.batches import decode
from leanrec.kernels.forward.head import logits as fused_logits
from leanrec.kernels.ids.hashing import MISSING
from leanrec.nn.embedder import Embedder
from leanrec.nn.mixed import Mixed
from leanrec.nn.side import Side
from leanrec.ops import bags
from leanrec.ops.distinct import compose, distinct
from leanrec.ops.tensors import array, empty
from leanrec.storage.keyindex import KeyIndex

_BATCH = 8192  # the kernel holds no layer's output for the whole batch
_FUSED_BATCH = 32_768


class Head(nn.Module):
    """A backbone, its bias, and the scale that calibration sets."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.bias = nn.Parameter(torch.zeros(1))
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, fields: Fields) -> Tensor:
        return torch.addcmul(self.bias, self.backbone(fields), self.scale)

    def rescale(self, scale: float, shift: float) -> None:
        """From now on give `scale * logit + shift`."""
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
        self.fused: Fused | None = None

    def fuse(self) -> None:
        """From now on score through one kernel, if there is one. The head must not change again."""
        if self.device.type == "cpu":
            self.fused = fuse(self.head.backbone, self.head.scale.item(), self.head.bias.item())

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
        """What it takes for each of the dictionary's codes: rows if it can, and otherwise keys."""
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
        ids = torch.from_numpy(batch.ids).to(self.device)
        device = self.device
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
        elif self.index and not self.keyed:
            # Most rare keys share an unseen row, so there are fewer distinct rows than keys.
            rows = torch.from_numpy(self.index.find(values.cpu().numpy(), starts))
            values, starts, shared = distinct(rows.to(device), starts)
            matrix = self.embedder(values, None)
            inverse = compose(shared, inverse)
        else:
            matrix = self.embed(values, starts, counts)
        numbers = None if batch.numbers is None else torch.from_numpy(batch.numbers).to(device)
        index, vocabs, starts, lists = arrange(self.layout, batch, starts, inverse)
        if lists:
            matrix = torch.cat([matrix, *(bags.pool(matrix, *own) for own in lists.values())])
        return Fields(matrix, index, vocabs, starts, self.dim, lists, numbers)

    def forward(self, batch: Batch) -> Tensor:
        fields = self.fields(batch)
        if not self.fused:
            return self.head(fields)
        out = empty(batch.size)
        fused_logits(array(fields.matrix), array(fields.index), *self.fused, out.numpy())
        return out

    def unseen(self, examples: Examples) -> np.ndarray:
        """`[2, fields]`: how many keys have no row of their own, and how many are not missing."""
        batch = examples.batch(np.arange(len(examples)))
        shared = ~self.embedder.has_row(batch.ids, batch.starts[self.layout.first_fields])
        given = batch.ids != MISSING
        counts = np.zeros((2, len(batch.ids) + 1), np.int64)
        np.cumsum([shared & given, given], 1, out=counts[:, 1:])
        return np.diff(counts[:, batch.starts])

    def logits(self, examples: Examples, batch_size: int | None = None) -> np.ndarray:
        """float32 logits, never computed in a lower precision."""
        batch_size = batch_size or (_FUSED_BATCH if self.fused and not self.keyed else _BATCH)
        with usual_defaults(), torch.no_grad():
            parts = [self(batch).cpu().numpy() for batch in examples.batches(batch_size)]
        return np.concatenate([np.empty(0, np.float32), *parts])
