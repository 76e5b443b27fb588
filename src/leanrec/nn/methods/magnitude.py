"""`magnitude`: train a table, prune its smallest weights once, and train on under that mask.

Han et al., Learning both Weights and Connections for Efficient Neural Networks, NeurIPS 2015.
"""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import FusedLookup, Ids, Layer
from leanrec.nn.method import Method, Site, Stage, TrainerHooks, largest
from leanrec.nn.methods.table import TableEmbedding, packed_size
from leanrec.nn.quantized import as_array
from leanrec.nn.rows import Rows
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.sparse import SparseRows


class MaskedEmbedding(Layer):
    """A table in which only the weights under `mask` count."""

    mask: Tensor

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        super().__init__(embedding_dim, padding_idx, num_embeddings=num_embeddings)
        self.table = Rows(num_embeddings, embedding_dim, distinct=True)
        self.register_buffer("mask", torch.ones(num_embeddings, embedding_dim, dtype=torch.bool))

    def lookup(self, ids: Ids) -> Tensor:
        return self.table(ids.rows) * self.mask.index_select(0, ids.rows)

    def fused_lookup(self) -> FusedLookup | None:
        return FusedLookup(self.table, mask=self.mask) if self.keeps(MaskedEmbedding) else None

    @torch.no_grad()
    def importance(self) -> Tensor:
        """A score for each weight. Pruning keeps the highest."""
        return self.table.weight.abs()

    def prune(self, density: float) -> None:
        """Keep this share of the weights from now on."""
        scores = self.importance().masked_fill(~self.mask, -torch.inf).flatten()
        kept = scores.topk(round(density * len(scores)), sorted=False).indices
        self.mask.zero_().view(-1)[kept] = True


class Pruning(Method):
    """What the pruning methods share. A row that loses every weight loses its key too."""

    density: float | None = Field(None, gt=0, le=1)
    """The share of the weights to keep: as many as fit the budget, or without one 0.1."""

    def suits(self, site: Site) -> bool:
        return True  # it narrows each row as far as it needs to

    def _size(self, site: Site, index: KeyIndex, mask: np.ndarray) -> int:
        size_template = SparseRows.size_template(mask, self.precision(site.budgeted))
        return packed_size(index, site.width, SparseRows.kind, size_template)

    def smallest(self, site: Site) -> int:
        index = site.index(0)
        return self._size(site, index, np.zeros((index.rows, site.width), bool))

    def select(self, embedder: Embedder, site: Site) -> tuple[KeyIndex, np.ndarray, np.ndarray]:
        """The index that fits, the present row of each of its rows, and their mask."""
        assert isinstance(embedder.layer, MaskedEmbedding)
        scores = embedder.layer.importance().cpu().numpy()
        old = embedder.index
        keys = site.keys_by_row(old)
        ranked = np.sort(scores, axis=None)[::-1]
        lossy = [site.budgeted and hashed for hashed in site.dictionary.hashed]

        def keep(count: int) -> tuple[KeyIndex, np.ndarray, np.ndarray]:
            mask = scores > ranked[count] if count < len(ranked) else np.ones(scores.shape, bool)
            alive: np.ndarray = np.logical_or.reduce(mask, 1)
            index, sources = KeyIndex.remap(keys, old.starts, alive, lossy)
            return index, sources, mask[sources]

        def fits(count: int) -> bool:
            return site.budget is None or self._size(site, *keep(count)[::2]) <= site.budget

        return keep(
            largest(fits, 0, int((self.density or (1 if site.budgeted else 0.1)) * len(ranked)))
        )

    def cut(self, embedder: Embedder, site: Site, values: Tensor) -> None:
        """Leave the embedder with those of `values` that fit, under a fixed mask."""
        embedder.index, sources, mask = self.select(embedder, site)
        with torch.device("meta"):
            layer = MaskedEmbedding(*mask.shape)
        layer.table = Rows.of(values[torch.from_numpy(sources)], distinct=True)
        layer.mask = torch.from_numpy(mask)
        embedder.layer = layer

    def freeze(self, embedder: Embedder) -> Embedder:
        layer = embedder.layer
        assert isinstance(layer, MaskedEmbedding)
        kept = layer.mask.cpu().numpy()
        packed = SparseRows.pack(as_array(layer.table.weight), kept, embedder.bits)
        return Embedder(embedder.index, TableEmbedding.of(packed), 32)


class Magnitude(Pruning):
    """The linear weights are pruned with the rest."""

    name = "magnitude"

    def build(self, site: Site) -> Embedder:
        index = site.full_index()
        return Embedder(
            index, MaskedEmbedding(index.rows, site.width), self.precision(site.budgeted)
        )

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        yield Stage("Training")
        self.cut(embedder, site, embedder.layer.get_parameter("table.weight"))
        yield Stage("Fine-tuning")
