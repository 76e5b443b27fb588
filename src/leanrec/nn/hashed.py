"""`hash` and `bloom`: tables that all IDs share, `e = sum of W[h_i(key)]` over k hashes.

With one hash this is the hashing trick (Weinberger et al., ICML 2009). With several it is a Bloom
embedding (Serra and Karatzoglou, RecSys 2017). There is no vocabulary.
"""

from pydantic import Field
from torch import Tensor

from leanrec.kernels.codes import buckets, family
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.rows import INITIAL_SPREAD, Rows

MAX_HASHES = 64


class HashedEmbedding(Layer):
    """Any int64 ID as the sum of `hashes` rows of a table with `num_buckets` rows."""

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
        if not (0 < num_buckets < 2**31 and 0 < hashes <= MAX_HASHES):
            raise ValueError(f"need 1 to 2^31 - 1 buckets, and 1 to {MAX_HASHES} hashes")
        self.table = Rows(num_buckets, embedding_dim, spread=INITIAL_SPREAD / hashes**0.5)
        self.register_buffer("family", family(hashes, seed))

    def components(self, keys: Tensor) -> Tensor:
        """`[keys, hashes, embedding_dim]`: the rows that each key hashes to."""
        picked = buckets(keys, self.family, self.table.shape[0])
        return self.table(picked.flatten()).view(*picked.shape, self.embedding_dim)

    def lookup(self, rows: Tensor, keys: Tensor) -> Tensor:
        components = self.components(keys)
        return components.squeeze(1) if components.shape[1] == 1 else components.sum(1)


class Hash(Method):
    """All columns share one table, each with its own salt."""

    name = "hash"
    rows: int | None = Field(None, ge=1, lt=2**31)
    """Rows in the table: as many as fit the budget, or without one a quarter as many as IDs."""

    def sizes(self, site: Site) -> tuple[int, int, int]:
        ids = int(site.frequent.sum())
        return (
            (self.rows,) * 3
            if self.rows
            else (1, max(ids // 4, 256), min(64 * ids + 256, 2**31 - 1))
        )

    def layer(self, site: Site, size: int) -> Layer:
        return HashedEmbedding(size, site.width)

    def create(self, site: Site, size: int) -> Embedder:
        index = site.dictionary.index(site.most_frequent(0), fingerprints=False)
        return Embedder(index, self.layer(site, size), self.precision(site.budgeted))
