"""`pep`: plug-in embedding pruning, `e = sign(V) * relu(|V| - sigmoid(s))` with `s` learned.

Liu et al., Learnable Embedding Sizes for Recommender Systems, ICLR 2021. A search learns the mask,
`V` is rewound to its initial values, and training starts again under the mask.

The loss only ever pulls thresholds down. What pushes them up here is one offset on `s`, which
`steer` sets so that a chosen share of the weights survives. So the search meets its target in any
number of steps, and `s` decides only where the survivors are.

Unlike the paper's, a pruned weight keeps its gradient and can come back. Without that, the noise of
training prunes weights at random as they cross zero.
"""

from collections.abc import Iterator
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import FusedLookup, Ids
from leanrec.nn.method import Site, Stage, TrainerHooks
from leanrec.nn.methods.magnitude import MaskedEmbedding, Pruning
from leanrec.nn.rows import Rows
from leanrec.ops.shrink import shrink

Granularity = Literal["global", "dimension", "feature", "feature-dimension"]
_SAMPLE = 100_000  # weights from which `steer` estimates a quantile
_PRUNE_FROM = 0.15  # of the search
_PRUNE_UNTIL = 0.8


class PrunedEmbedding(MaskedEmbedding):
    """A table for the IDs below `num_embeddings` that learns which of its weights it needs.

    Train it while calling `steer` with a falling density, call `rewind`, and train again.
    """

    offset: Tensor
    initial: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        granularity: Granularity = "feature-dimension",
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        if granularity not in get_args(Granularity):
            raise ValueError(f"there is no granularity {granularity!r}")
        width = embedding_dim if granularity.endswith("dimension") else 1
        self.s: Rows | nn.Parameter
        if granularity.startswith("feature"):
            self.s = Rows(num_embeddings, width, spread=0, distinct=True, decay=0.1)
        else:
            self.s = nn.Parameter(torch.zeros(1, width))
        self.register_buffer("offset", torch.tensor(-8.0))
        self.register_buffer("initial", self.table.weight.detach().clone())
        self.searching = True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.searching)

    def set_extra_state(self, state: Tensor) -> None:
        self.searching = bool(state)

    def lookup(self, ids: Ids) -> Tensor:
        if not self.searching:
            return super().lookup(ids)
        s = self.s(ids.rows) if isinstance(self.s, Rows) else self.s
        return shrink(self.table(ids.rows), s, self.offset)

    def fused_lookup(self) -> FusedLookup | None:
        if not self.keeps(PrunedEmbedding):
            return None
        if not self.searching:
            return FusedLookup(self.table, mask=self.mask)
        if isinstance(self.s, Rows) and self.s.shape == self.table.shape:
            return FusedLookup(self.table, s=self.s, offset=self.offset)
        return None

    @torch.no_grad()
    def importance(self, every: int = 1) -> Tensor:
        """The offset at which each weight would be pruned."""
        sizes = self.table.weight[::every].abs().float()
        s = self.s.weight[::every] if isinstance(self.s, Rows) else self.s
        return sizes.logit(1e-6) + (sizes - 1).relu() - s

    def density(self) -> float:
        """The share of the weights that are not zero."""
        alive = self.importance() > self.offset if self.searching else self.mask
        return alive.float().mean().item()

    def steer(self, density: float) -> None:
        """Move all the thresholds together, so that this share of the weights survives."""
        scores = self.importance(every=self.mask.numel() // _SAMPLE + 1).flatten()
        self.offset.copy_(scores.kthvalue(max(round((1 - density) * len(scores)), 1)).values)

    def rewind(self) -> None:
        """End the search: fix the mask, and put the weights back to their initial values."""
        self.prune(self.density())
        self.table.weight.detach().copy_(self.initial)
        self.searching = False


class Pep(Pruning):
    """The linear weights are pruned with the rest."""

    name = "pep"
    granularity: Granularity = "feature-dimension"
    """What shares one learned threshold."""

    def build(self, site: Site) -> Embedder:
        index = site.full_index()
        layer = PrunedEmbedding(index.rows, site.width, granularity=self.granularity)
        return Embedder(index, layer, self.precision(site.budgeted))

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        layer = embedder.layer
        targets = dict[str, float]()
        assert isinstance(layer, PrunedEmbedding)

        def steer(done: float) -> None:
            along = min((done - _PRUNE_FROM) / (_PRUNE_UNTIL - _PRUNE_FROM), 1)
            if along > 0:
                # What a weight costs depends on how the mask has gathered, so ask more than once.
                if (third := str(int(3 * along))) not in targets:
                    _, _, kept = self.select(embedder, site)
                    targets[third] = int(kept.sum()) / layer.mask.numel()
                layer.steer(max(targets[third], 1e-6) ** (1 - (1 - along) ** 2))

        yield Stage("Searching", "search", steer, notes=targets)
        self.cut(embedder, site, layer.initial)
        hooks.restart()
        yield Stage("Retraining")
