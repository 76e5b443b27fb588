"""`local`: the locally connected layer, in which each field becomes one number.

Chen et al., Locally Connected Deep Learning Framework for Industrial-scale Recommender Systems,
WWW 2017. The first matrix of a network on one-hot input, d x K, is factored into a block-diagonal
d x f part, which holds d numbers, and a dense f x K part. The first starts from the weights of a
logistic regression. Continuous features join at the second.
"""

from collections.abc import Iterator

from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Site, Stage, TrainerHooks
from leanrec.nn.methods.table import Table, TableEmbedding


class LocalEmbedding(TableEmbedding):
    """One number for each ID below `num_embeddings`: `[..., 1]` out.

    Summed over the fields it is a logistic regression, so train that first and then put the
    dense layers on top, or call `warm_start`.
    """

    kind = "LocalEmbedding"

    def __init__(
        self, num_embeddings: int, embedding_dim: int = 1, padding_idx: int | None = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        self.table.get_parameter("weight").detach().zero_()

    def warm_start(self, weights: Tensor) -> None:
        """Start from a logistic regression's `[num_embeddings]` weights."""
        self.table.get_parameter("weight").detach().copy_(weights.detach().reshape(-1, 1).clone())


class Local(Table):
    """With `mlp` this is LC-DNN, and with `wide-deep` LC-W&D."""

    name = "local"
    dim = 1
    models = ("wide-deep",)
    continuous = True

    def objection(self, model: str, site: Site) -> str | None:
        if model in ("mlp", "wide-deep", "deepfm"):
            return None
        return "it gives each field one number for a dense tower: use mlp, wide-deep or deepfm"

    def suits(self, site: Site) -> bool:
        return True  # there is nothing narrower

    def create(self, site: Site, size: int) -> Embedder:
        index = site.index(size)
        layer = LocalEmbedding(index.rows, site.width)
        return Embedder(index, layer, self.precision(site.budgeted))

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        if not site.earlier:
            yield Stage("Logistic regression", "linear")
            assert isinstance(embedder.layer, LocalEmbedding)
            embedder.layer.warm_start(embedder.layer.get_parameter("table.weight")[:, -1])
        yield Stage("Training")
