"""`table`: a row of its own for every frequent ID, `e = W[row]`."""

from typing import Self

import torch
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import FusedLookup, Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.quantized import Quantized
from leanrec.nn.rows import Rows
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import PackedRows
from leanrec.storage.section import Tree


class TableEmbedding(Layer):
    """A plain table for the IDs below `num_embeddings`."""

    kind = "TableEmbedding"

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        super().__init__(embedding_dim, padding_idx, num_embeddings=num_embeddings)
        self.table: Quantized | Rows = Rows(num_embeddings, embedding_dim, distinct=True)

    @classmethod
    def of(cls, table: PackedRows | Rows) -> Self:
        """A layer that reads `table`."""
        with torch.device("meta"):
            layer = cls(*table.shape)
        layer.table = table if isinstance(table, Rows) else Quantized(table)
        return layer

    def lookup(self, ids: Ids) -> Tensor:
        return self.table(ids.rows)

    def fused_lookup(self) -> FusedLookup | None:
        table = self.table
        return (
            FusedLookup(table) if self.keeps(TableEmbedding) and isinstance(table, Rows) else None
        )


def packed_size(index: KeyIndex, width: int, kind: str, template: Tree) -> int:
    """The most bytes of an embedder that is one packed table, of this kind and size template."""
    with torch.device("meta"):
        embedder = Embedder(index, TableEmbedding(index.rows, width), 32)
    return embedder.size(table=(kind, template))


class Table(Method):
    """Under a budget, the most frequent IDs keep their rows and the rest share the unseen row."""

    name = "table"
    updatable = True

    def sizes(self, site: Site) -> tuple[int, int, int]:
        return 0, site.ids, site.ids

    def claim(self, site: Site, size: int) -> int:
        return super().claim(site.whole(size), size)

    def create(self, site: Site, size: int) -> Embedder:
        index = site.index(size)
        return Embedder(
            index, TableEmbedding(index.rows, site.width), self.precision(site.budgeted)
        )
