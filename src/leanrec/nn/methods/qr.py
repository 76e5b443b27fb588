"""`qr`: `e = R[row mod m] * (1 + Q[row div m])`, so no two IDs share both of their rows.

Shi et al., Compositional Embeddings Using Complementary Partitions for Memory-Efficient
Recommendation Systems, KDD 2020. The 1 lets the quotient rows start from, and decay to, no effect.
"""

import math
from typing import Literal

from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.rows import Rows

Combine = Literal["product", "sum"]


class QREmbedding(Layer):
    """The IDs below `num_embeddings`, from `num_buckets` remainder rows and a few quotient rows."""

    kind = "QREmbedding"

    def __init__(
        self,
        num_embeddings: int,
        num_buckets: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        combine: Combine = "product",
    ) -> None:
        sizes = {"num_embeddings": num_embeddings, "num_buckets": num_buckets}
        super().__init__(embedding_dim, padding_idx, **sizes, combine=combine)
        if combine not in ("product", "sum"):
            raise ValueError(f"combine must be 'product' or 'sum', not {combine!r}")
        self.product = combine == "product"
        self.remainders = Rows(num_buckets, embedding_dim)
        quotients = -(-num_embeddings // num_buckets)
        self.quotients = Rows(quotients, embedding_dim, spread=1 if self.product else 0.05)

    def lookup(self, ids: Ids) -> Tensor:
        buckets = self.remainders.shape[0]
        quotients = ids.rows // buckets
        remainder = self.remainders(ids.rows - quotients * buckets)
        quotient = self.quotients(quotients)
        return remainder * (1 + quotient) if self.product else remainder + quotient


class QuotientRemainder(Method):
    """It needs a vocabulary. When the budget is tight, that holds the most frequent IDs only."""

    name = "qr"
    combine: Combine = "product"

    def sizes(self, site: Site) -> tuple[int, int, int]:
        return 1, max(site.ids // 4, math.isqrt(site.ids), 64), site.ids + 64

    def create(self, site: Site, size: int) -> Embedder:
        index = site.index(min(size**2, 32 * size))
        layer = QREmbedding(index.rows, min(size, index.rows), site.width, combine=self.combine)
        return Embedder(index, layer, self.precision(site.budgeted))
