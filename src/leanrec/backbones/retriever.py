"""`retriever`: one table of items, which serves both a user's history and the items to be ranked.

`score = query . unit(vector) + bias`, where the query is a linear map of some views of the history,
plus a small tower over them. There is no table of users.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.catalogue import Catalogue
from leanrec.host.torch_defaults import usual_defaults
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.encoder import encoder_shapes
from leanrec.nn import Embedder
from leanrec.nn.side import Side
from leanrec.ops.softmax import Encoding, FusedSoftmax, SequenceBatch, softmax_loss_torch
from leanrec.ops.tensors import use_kernels

DECAYS = np.array([0, 0.7, 0.95], np.float32)
"""The views of a history in order: its last item, its last few, and its last twenty or so."""
AS_A_SET = np.ones(1, np.float32)
SCALE = 10.0
"""The length of a query in training. A learned one grows until the model has memorised its log."""

_READ_AT_ONCE = 16_384


class ViewEncoder(nn.Module):
    """`[queries, views * dim]` to `[queries, dim]`. It starts as the sum of the views."""

    def __init__(self, views: int, dim: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        _, *tower = (torch.zeros(shape) for shape in encoder_shapes(views, dim, hidden))
        for matrix in tower[:-1:2]:
            nn.init.normal_(matrix, std=0.3 * (dim / matrix.shape[1]) ** 0.5)
        for matrix in tower[-1:]:
            nn.init.normal_(matrix, std=0.06 / matrix.shape[1] ** 0.5)
        self.weights = nn.ParameterList([torch.eye(dim).repeat(1, views) / views, *tower])

    def forward(self, views: Tensor) -> Tensor:
        linear, *tower = self.weights
        directions = nn.functional.linear(views, linear)
        if not tower:
            return directions
        for matrix, bias in zip(tower[:-1:2], tower[1::2], strict=True):
            views = nn.functional.linear(views, matrix, bias).relu_()
        return directions + nn.functional.linear(views, tower[-1])


class ItemTower(nn.Module):
    """Item numbers to rows, through any embedding layer and any side features."""

    def __init__(self, embedder: Embedder, side: Side | None, catalogue: Catalogue) -> None:
        super().__init__()
        self.side = side
        self.embedder = embedder  # last, because the trainer reports on the last table
        self._features = catalogue.features

    def forward(self, items: np.ndarray, device: torch.device) -> Tensor:
        keys = torch.from_numpy(items).to(device)
        side = None
        if self.side and self._features:
            side = self.side.means(self._features.take(items), device)
            keys = self.side.disguised(keys, 0, len(keys))
        return self.embedder(keys, np.array([0, len(keys)]), None, side)

    @usual_defaults()
    @torch.no_grad()
    def read(self, items: np.ndarray) -> np.ndarray:
        """The rows as float32, on the processor."""
        held = [*self.parameters(), *self.buffers()]
        device = held[0].device if held else torch.device("cpu")
        parts = np.split(items, range(_READ_AT_ONCE, len(items), _READ_AT_ONCE))
        return np.concatenate([self(part, device).cpu().numpy() for part in parts])

    @classmethod
    @usual_defaults()
    def of_stored(cls, model: ModelFile) -> Self:
        assert model.catalogue
        embedder = Embedder.of_stored(model.embedders[0])
        side = Side.of_stored(model.side, model.catalogue) if model.side else None
        if embedder.layer.side_dim not in (0, model.width if side else 0):
            raise ValueError("weights that do not match the columns")
        return cls(embedder, side, model.catalogue).eval()


class RetrieverNetwork(nn.Module):
    """`trained` is how many items a batch can hold."""

    def __init__(
        self, tower: ItemTower, head: ViewEncoder, decays: np.ndarray, trained: int
    ) -> None:
        super().__init__()
        self.head = head
        self.tower = tower
        self.decays = decays
        self.dim = len(head.weights[0])
        self._trained = trained
        self._softmax = FusedSoftmax()

    @property
    def embedder(self) -> Embedder:
        return self.tower.embedder

    @property
    def device(self) -> torch.device:
        return self.head.weights[0].device

    @property
    def keyed(self) -> bool:
        """Whether distinct items may read the same row."""
        shared = self.embedder.index.rows - 1 < self._trained
        return shared or self.embedder.keyed or self.tower.side is not None

    def fields(self, batch: SequenceBatch) -> Tensor:
        """The rows of the batch's items."""
        return self.tower(batch.items, self.device)

    def loss_grad(self, batch: SequenceBatch) -> tuple[Tensor, Tensor]:
        """The last value of the summed loss that autograd knows, and its gradient."""
        matrix = self.fields(batch)
        encoding = Encoding(self.decays, self.head, SCALE)
        if use_kernels(matrix):
            return matrix, self._softmax.grad(matrix.detach(), batch, encoding)
        loss = softmax_loss_torch(matrix, batch, encoding)
        return loss, torch.ones_like(loss)
