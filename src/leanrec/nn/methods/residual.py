"""`residual`: res-embedding, `E = g(Z) C + R`, with a penalty on `R`.

Zhou et al., Res-embedding for Deep Learning Based Click-Through Rate Prediction Modeling,
DLP-KDD 2019. `Z` is the interest graph, and `g` turns an item's row of it into weights over its
neighbours' central vectors `C`. The whole folds into one table.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from leanrec.dataset.graph import interest_graph
from leanrec.features.examples import Ragged
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Site, Stage, TrainerHooks
from leanrec.nn.methods.adaptive import Adaptive
from leanrec.nn.methods.table import Table, TableEmbedding
from leanrec.nn.rows import Rows
from leanrec.ops.bags import dots, pool, take
from leanrec.storage.packed import Bits

Aggregate = Literal["average", "gcn", "attention"]
_FOLD_ROWS = 65_536


class ResidualEmbedding(Layer):
    """A table for the IDs below `num_embeddings` in which related items share most of a vector.

    Give it its graph with `from_histories` or `connect`, and add `penalty()` to the loss.
    """

    neighbours: Tensor
    weights: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        aggregate: Aggregate = "gcn",
        neighbours: int = 8,
        residual_l2: float = 0.006,
    ) -> None:
        options = {"aggregate": aggregate, "neighbours": neighbours, "residual_l2": residual_l2}
        super().__init__(embedding_dim, padding_idx, num_embeddings=num_embeddings, **options)
        if aggregate not in ("average", "gcn", "attention"):
            raise ValueError(f"aggregate must be average, gcn or attention, not {aggregate!r}")
        self.aggregate = aggregate
        self.residual_l2 = residual_l2
        self.central = Rows(num_embeddings, embedding_dim)
        self.residual = Rows(num_embeddings, embedding_dim, distinct=True)
        self.register_buffer(
            "neighbours", torch.zeros(num_embeddings, neighbours, dtype=torch.int32)
        )
        self.register_buffer("weights", torch.zeros(num_embeddings, neighbours))
        self._penalty: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_penalty": None}  # part of a graph, which cannot be copied

    @classmethod
    def from_histories(
        cls,
        histories: Iterable[Sequence[int]],
        num_embeddings: int,
        embedding_dim: int,
        **options: Any,
    ) -> Self:
        """A layer whose graph comes from training histories, each oldest first."""
        layer = cls(num_embeddings, embedding_dim, **options)
        lists = [np.asarray(history, np.int64) for history in histories]
        lists = [items[items != layer.padding_idx] for items in lists]
        ragged = Ragged.of(np.concatenate(lists), np.array([len(items) for items in lists]))
        if not 0 <= ragged.items.min(initial=0) <= ragged.items.max(initial=0) < num_embeddings:
            raise IndexError(f"a history holds an ID that is not below {num_embeddings}")
        layer.connect(*interest_graph(ragged, num_embeddings, neighbours=layer.weights.shape[1]))
        return layer

    def connect(self, neighbours: np.ndarray, counts: np.ndarray) -> None:
        """Take each ID's neighbours and its count of each, as `interest_graph` gives them."""
        if self.aggregate == "gcn":
            roots = np.sqrt(np.maximum(counts.sum(1), 1))
            weights = counts / roots[:, None] / roots[neighbours]
        else:
            weights = (counts > 0) / np.maximum(np.count_nonzero(counts, 1), 1)[:, None]
        self.neighbours.copy_(torch.from_numpy(neighbours))
        self.weights.copy_(torch.from_numpy(weights))

    def lookup(self, ids: Ids) -> Tensor:
        around = self.neighbours.index_select(0, ids.rows)
        weights = self.weights.index_select(0, ids.rows)
        connected = weights[:, :1] > 0
        offsets = torch.arange(len(around) + 1, device=around.device) * around.shape[1]
        if self.aggregate == "attention":
            matrix, places = self.central.read(torch.cat([ids.rows[:, None], around], 1))
            own = take(matrix, places[:, 0])
            places = places[:, 1:]
            scores = dots(matrix, places, own).masked_fill(weights == 0, -1e4)
            weights = scores.softmax(1) * connected
        else:
            matrix, places = self.central.read(around)
        central = pool(matrix, places.flatten(), offsets, weights.flatten())
        residual = self.residual(ids.rows)
        if self.training:
            kept = (residual * connected).flatten()
            self._penalty = self.residual_l2 * kept.dot(kept)
        return central + residual

    def penalty(self) -> Tensor | None:
        """`residual_l2` times the squared residuals last looked up, of IDs that have neighbours."""
        return self._penalty

    @torch.no_grad()
    def folded(self) -> TableEmbedding:
        """The same vectors as one plain table."""
        rows = torch.arange(len(self.weights), device=self.weights.device).split(_FOLD_ROWS)
        vectors = torch.cat([self.lookup(Ids(part, part)) for part in rows])
        layer = TableEmbedding.of(Rows.of(vectors, distinct=True))
        layer.padding_idx = self.padding_idx
        return layer


class Residual(Adaptive):
    """Under a budget or a `tolerance`, the folded table is packed as `adaptive` packs one."""

    name = "residual"
    takes_bases = False
    models = ("pnn",)
    history = True
    bits: Bits | None = None
    """Bits per weight of the backbone, and without a budget of the table too."""
    aggregate: Aggregate = "gcn"
    penalty: float = Field(0.001, ge=0)
    """The L2 penalty on the residuals of a batch's items."""
    neighbours: int = Field(24, ge=1, le=256)
    """How many neighbours an item keeps. The paper has 8."""
    window: int = Field(4, ge=1, le=32)
    """How far apart two items of a history may be. The paper has 2."""

    def objection(self, model: str, site: Site) -> str | None:
        if model == "lr":
            return "it relates vectors, and lr has none"
        if not site.histories:
            return "its graph comes from --history, or else from the two columns with the most IDs"
        return None

    def smallest(self, site: Site) -> int:
        return super().smallest(site) if site.budgeted else Table(bits=self.bits).smallest(site)

    def build(self, site: Site) -> Embedder:
        index = site.full_index()
        if site.earlier:  # the folded table goes on learning
            table = TableEmbedding(index.rows, site.width)
            return Embedder(index, table, self.precision(site.budgeted))
        rows = site.dictionary.rows(index)
        items = np.concatenate([rows[history.items] for history in site.histories])
        lengths = np.concatenate([np.diff(history.offsets) for history in site.histories])
        histories = Ragged.of(items, lengths)
        layer = ResidualEmbedding(
            index.rows,
            site.width,
            aggregate=self.aggregate,
            neighbours=self.neighbours,
            residual_l2=self.penalty,
        )
        layer.connect(*interest_graph(histories, index.rows, self.window, self.neighbours))
        return Embedder(index, layer, self.precision(site.budgeted))

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        yield Stage("Training")
        if isinstance(embedder.layer, ResidualEmbedding):
            embedder.layer = embedder.layer.folded()
        if site.budgeted or self.tolerance:
            yield from self.rounding(embedder, site, hooks)
