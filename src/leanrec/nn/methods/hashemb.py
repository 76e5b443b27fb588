"""`hashemb`: `e = sum of p[row, i] * W[h_i(key)]`, with the weights `p` learned for each ID.

Svenstrup et al., Hash Embeddings for Efficient Word Representations, NeurIPS 2017.
"""

from pydantic import Field
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.methods.hashed import MAX_HASHES, hashed_sum, hashed_table
from leanrec.nn.rows import Rows
from leanrec.ops.tables.codes import family


class WeightedHashEmbedding(Layer):
    """Each ID below `num_embeddings` mixes `hashes` rows of a table with `num_buckets` rows."""

    kind = "WeightedHashEmbedding"
    keyed = True
    family: Tensor

    def __init__(
        self,
        num_embeddings: int,
        num_buckets: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        hashes: int = 2,
        seed: int = 0,
    ) -> None:
        sizes = {"num_embeddings": num_embeddings, "num_buckets": num_buckets, "hashes": hashes}
        super().__init__(embedding_dim, padding_idx, **sizes, seed=seed)
        self.table = hashed_table(num_buckets, embedding_dim, hashes)
        self.importance = Rows(num_embeddings, hashes, spread=0)  # less 1, so that it decays to 1
        self.register_buffer("family", family(hashes, seed))

    def lookup(self, ids: Ids) -> Tensor:
        return hashed_sum(self.table, ids.keys, self.family, 1 + self.importance(ids.rows))


class WeightedHash(Method):
    """When the budget is tight, only the most frequent IDs get weights of their own."""

    name = "hashemb"
    hashes: int = Field(2, ge=1, le=MAX_HASHES)
    """Rows mixed for each ID."""

    def sizes(self, site: Site) -> tuple[int, int, int]:
        return 1, max(site.ids // 4, 256), 16 * site.ids + 256

    def create(self, site: Site, size: int) -> Embedder:
        index = site.index(2 * size * site.width // self.hashes)
        layer = WeightedHashEmbedding(index.rows, size, site.width, hashes=self.hashes)
        return Embedder(index, layer, self.precision(site.budgeted))
