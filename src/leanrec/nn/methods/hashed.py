"""`hash` and `bloom`: tables that all IDs share, `e = sum of W[h_i(key)]` over k hashes.

With one hash this is the hashing trick (Weinberger et al., ICML 2009). With several it is a Bloom
embedding (Serra and Karatzoglou, RecSys 2017). There is no vocabulary.
"""

from pydantic import Field
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.rows import INITIAL_SPREAD, Rows, summed
from leanrec.ops.tables.codes import buckets, family

MAX_HASHES = 64


def hashed_table(rows: int, width: int, hashes: int) -> Rows:
    """A table of which each ID will sum `hashes` rows."""
    if not (0 < rows < 2**31 and 0 < hashes <= MAX_HASHES):
        raise ValueError(f"need 1 to 2^31 - 1 buckets, and 1 to {MAX_HASHES} hashes")
    return Rows(rows, width, spread=INITIAL_SPREAD / hashes**0.5)


def hashed_sum(table: Rows, keys: Tensor, hashes: Tensor, weights: Tensor | None = None) -> Tensor:
    """`[keys, width]`: the sum of the rows that each key hashes to, times any `weights`."""
    return summed(table, buckets(keys, hashes, table.shape[0]), weights)


class HashedEmbedding(Layer):
    """Any int64 ID as the sum of `hashes` rows of a table with `num_buckets` rows."""

    kind = "HashedEmbedding"
    keyed = True
    family: Tensor

    def __init__(
        self,
        num_buckets: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        hashes: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(
            embedding_dim, padding_idx, num_buckets=num_buckets, hashes=hashes, seed=seed
        )
        self.table = hashed_table(num_buckets, embedding_dim, hashes)
        self.register_buffer("family", family(hashes, seed))

    def lookup(self, ids: Ids) -> Tensor:
        return hashed_sum(self.table, ids.keys, self.family)


class Hash(Method):
    """All columns share one table, each with its own salt."""

    name = "hash"
    updatable = True
    rows: int | None = Field(None, ge=1, lt=2**31)
    """Rows in the table: as many as fit the budget, or without one a quarter as many as IDs."""

    def sizes(self, site: Site) -> tuple[int, int, int]:
        ids = site.ids
        rows = self.rows or site.earlier
        return (rows,) * 3 if rows else (1, max(ids // 4, 256), min(64 * ids + 256, 2**31 - 1))

    def create(self, site: Site, size: int) -> Embedder:
        layer = HashedEmbedding(size, site.width)
        return Embedder(site.index(0), layer, self.precision(site.budgeted))


class Bloom(Hash):
    """Two IDs are confused only if all their hashes collide."""

    name = "bloom"
    hashes: int = Field(2, ge=2, le=MAX_HASHES)
    """Rows summed for each ID."""

    def create(self, site: Site, size: int) -> Embedder:
        layer = HashedEmbedding(size, site.width, hashes=self.hashes)
        return Embedder(site.index(0), layer, self.precision(site.budgeted))
