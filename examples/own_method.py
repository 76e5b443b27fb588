"""A new embedding method in one file: narrow rows, widened by one shared matrix.

Importing this module makes `embedding="lowrank"` a choice, and lets its model files load.
"""

from pydantic import Field
from torch import nn

import leanrec
from leanrec.nn import Embedder, Layer, Method, Rows
from leanrec.testing import check_embedding, check_method, planted_log


class LowRankEmbedding(Layer):
    def __init__(self, num_embeddings, embedding_dim, padding_idx=None, rank=4):
        super().__init__(embedding_dim, padding_idx, num_embeddings=num_embeddings, rank=rank)
        self.table = Rows(num_embeddings, rank)
        self.widen = nn.Linear(rank, embedding_dim, bias=False)

    def lookup(self, ids):
        return self.widen(self.table(ids.rows))


class LowRank(Method):
    name = "lowrank"
    rank: int = Field(4, ge=1)

    def sizes(self, site):
        """The size is how many IDs have a row: at least none, and usually and at most all."""
        return 0, site.ids, site.ids

    def create(self, site, size):
        index = site.index(size)
        layer = LowRankEmbedding(index.rows, site.width, rank=self.rank)
        return Embedder(index, layer, self.precision(site.budgeted))


if __name__ == "__main__":
    check_embedding(lambda padding_idx: LowRankEmbedding(40, 4, padding_idx))
    check_method("lowrank")
    print(leanrec.train(planted_log(5000, 0), "label", embedding="lowrank:rank=2", budget="8KB"))
