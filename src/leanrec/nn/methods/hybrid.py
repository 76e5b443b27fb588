"""`hybrid`: rows of their own for frequent IDs, and the sum of two hashed rows for the rest.

Zhang et al., Model Size Reduction Using Frequency Based Double Hashing for Recommender Systems,
RecSys 2020.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.methods.hashed import hashed_sum, hashed_table
from leanrec.nn.rows import Rows, summed
from leanrec.ops.bags import take
from leanrec.ops.tables.codes import family


class HeadAndTail(Layer):
    """IDs that have a row read it from a table. The others go to `tail`."""

    keyed = True

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, **settings: Any
    ) -> None:
        head = {"num_embeddings": num_embeddings} if num_embeddings else {}
        super().__init__(embedding_dim, padding_idx, **head, **settings)
        self.head = Rows(num_embeddings, embedding_dim) if num_embeddings else None

    def tail(self, ids: Ids) -> Tensor:
        """`[n, embedding_dim]` from the keys alone."""
        raise NotImplementedError

    def _own(self, ids: Ids) -> Tensor:
        rows = self.settings["num_embeddings"]
        return (ids.rows >= 0) & (ids.rows < rows) if ids.known is None else ids.known

    def lookup(self, ids: Ids) -> Tensor:
        if self.head is None:
            return self.tail(ids)
        own = self._own(ids)
        if torch.compiler.is_exporting():  # shapes cannot depend on the IDs
            return torch.where(own[:, None], self.head(ids.rows * own), self.tail(ids))
        heads = own.nonzero().squeeze(1)
        tails = (~own).nonzero().squeeze(1)
        first = self.head(ids.rows[heads])
        rest = self.tail(Ids(*(None if part is None else part[tails] for part in ids)))  # type: ignore[arg-type]
        places = torch.cat([heads, tails])
        order = torch.empty_like(places)
        order.scatter_(0, places, torch.arange(len(own), device=own.device))
        return take(torch.cat([first, rest.to(first.dtype)]), order)


class HybridEmbedding(HeadAndTail):
    """A table for the IDs below `num_embeddings`, and `num_buckets` hashed rows for any other."""

    kind = "HybridEmbedding"
    family: Tensor

    def __init__(
        self,
        num_embeddings: int,
        num_buckets: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, num_buckets=num_buckets, seed=seed
        )
        self.table = hashed_table(num_buckets, embedding_dim, 2)
        self.register_buffer("family", family(2, seed))

    def tail(self, ids: Ids) -> Tensor:
        return hashed_sum(self.table, ids.keys, self.family)

    def lookup(self, ids: Ids) -> Tensor:
        if not (isinstance(self.head, Rows) and self.head.summer):
            return super().lookup(ids)
        # The trainer's kernel skips a row whose weight is 0, which is quicker than splitting IDs.
        own = self._own(ids)[:, None].float()
        head = summed(self.head, ids.rows[:, None] * own.long(), own)
        return head + hashed_sum(self.table, ids.keys, self.family, (1 - own).expand(-1, 2))


class Hybrid(Method):
    """When the budget cannot hold the frequent IDs, they get four rows in five."""

    name = "hybrid"
    frequent: float = Field(0.1, gt=0, lt=1)
    """The share of the IDs that get their own rows."""

    def sizes(self, site: Site) -> tuple[int, int, int]:
        return 1, max(site.ids // 4, 256), 16 * site.ids + 256

    def create(self, site: Site, size: int) -> Embedder:
        own = min(int(self.frequent * site.ids), size * 4 // 5)
        index = site.index(own)
        layer = HybridEmbedding(index.rows, size - own, site.width)
        return Embedder(index, layer, self.precision(site.budgeted))
