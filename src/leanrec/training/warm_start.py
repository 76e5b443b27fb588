"""Starting a fit on new rows from what an earlier fit has learned.

Each row of the new table is `old + scale * change`, and L2 decay pulls only the change to zero.
With `scale = sqrt(penalty / (penalty + fisher))` that is Bayesian updating in a Laplace
approximation: a row that was well known moves little, and one that is absent keeps its value.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.placement import Placement
from leanrec.host import paging
from leanrec.nn import Embedder, Ids, Rows, Site
from leanrec.nn.methods.gained import GainedTable
from leanrec.ops.tensors import paged_copy, paged_like
from leanrec.storage.keyindex import KeyIndex

_LOOKED_UP = 65_536  # rows at once

PULL = 3
FIRM_PULL = 10
"""How much more strongly than the L2 alone a vector is held to its old value.

A first fit relies on stopping early as much as on its L2, which must be weak for interactions to
get started. `PULL` suits a log in which they matter, and `FIRM_PULL` one in which they do not.
"""


class Anchored(Rows):
    """Its weight is the change from `old`.

    `fisher` is a mean over a row's floats. If the last is a `linear` weight, most of the sum is
    about that one, because every example moves it fully.
    """

    old: Tensor
    scale: Tensor

    def __init__(
        self,
        old: Tensor,
        fisher: Tensor,
        penalty: float,
        distinct: bool,
        linear: bool = False,
        pull: float = 1,
    ) -> None:
        super().__init__(*old.shape, spread=0, distinct=distinct)
        self.fisher = fisher
        known = fisher / max(penalty, 1)
        of_vector = pull * (1 + known)
        of_last = 1 + old.shape[1] * known if linear else of_vector
        self.register_buffer("old", old, persistent=False)
        self.register_buffer(
            "scale", torch.stack([of_vector, of_last], 1).rsqrt(), persistent=False
        )

    @property
    def anchor(self) -> tuple[Tensor, Tensor]:
        return self.old, self.scale

    @staticmethod
    def _moved(old: Tensor, scale: Tensor, change: Tensor) -> Tensor:
        values = torch.addcmul(old, scale[:, :1], change)
        values[:, -1] += (scale[:, 1] - scale[:, 0]) * change[:, -1]
        return values

    def forward(self, rows: Tensor) -> Tensor:
        old = self.old.index_select(0, rows)
        scale = self.scale.index_select(0, rows)
        return self._moved(old, scale, super().forward(rows))

    def folded(self, gained: Tensor) -> tuple[Rows, Tensor]:
        """A plain table, and its rows' `fisher`, given what was `gained` about the changes."""
        values = self.weight.detach()
        for block in paging.blocks(values, self.old):
            values[block] = self._moved(self.old[block], self.scale[block], values[block])
        fisher = self.fisher + gained / self.scale[:, 1].cpu() ** 2
        return Rows.of(values, distinct=self.distinct), fisher


@dataclass(frozen=True)
class Prior:
    """A network after its first whole fit, before anything was pruned or rounded."""

    head: dict[str, Tensor]
    layer: dict[str, Tensor]
    """The layer's weights that are to be kept beside its table."""
    vectors: Tensor
    fisher: Tensor
    """For each row, the curvature of the summed loss there."""
    keys: np.ndarray
    """Each row's key, if the table has a row for each ID."""
    starts: np.ndarray
    rows: float
    """How many training rows `fisher` is worth."""
    later: dict[str, Tensor] = field(default_factory=dict)
    """What a later stage of the method asked to keep."""

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        head: torch.nn.Module,
        embedder: Embedder,
        site: Site,
        fisher: Tensor,
        examples: float,
    ) -> "Prior":
        layer = {}
        if isinstance(embedder.layer, GainedTable):
            layer = {"log_gains": embedder.layer.log_gains.cpu().clone()}
            vectors = embedder.layer.before_gains()
            if shared := embedder.layer.shared:
                fisher = fisher / torch.from_numpy(shared.own(np.arange(len(fisher)))) ** 2
        elif embedder.keyed:
            vectors = embedder.layer.get_parameter("table.weight").clone()
        else:
            rows = torch.arange(embedder.index.rows, device=next(embedder.parameters()).device)
            vectors = paged_like(rows.new_empty((len(rows), site.width), dtype=torch.float32))
            for first in range(0, len(rows), _LOOKED_UP):
                own = rows[first : first + _LOOKED_UP]
                paging.copy_into(vectors[first:][: len(own)], embedder.layer.lookup(Ids(own, own)))
        if world := embedder.world:  # every shard's new IDs start from the unseen rows in use
            unseen = embedder.index.starts[:-1]
            vectors[unseen] = world.broadcast(vectors[unseen])
        weights = {name: value.cpu().clone() for name, value in head.state_dict().items()}
        paging.release()
        keys = paging.stored(site.keys_by_row(embedder.index))
        fisher = paged_copy(fisher)
        return cls(weights, layer, vectors.cpu(), fisher, keys, embedder.index.starts, examples)

    def _moved(self, move: Callable[[np.ndarray], np.ndarray], starts: np.ndarray) -> "Prior":
        vectors, fisher = (torch.from_numpy(move(t.numpy())) for t in (self.vectors, self.fisher))
        return replace(self, vectors=vectors, fisher=fisher, keys=move(self.keys), starts=starts)

    def collected(self, world: ProcessGroup) -> "Prior":
        """From each rank's shard to the whole, on rank 0."""
        placement = Placement.of_shards(world, self.starts)
        return self._moved(placement.collect, placement.whole_starts)

    def dealt(self, world: ProcessGroup) -> "Prior":
        """From the whole, on rank 0, to this rank's shard."""
        placement = Placement.of_whole(world, self.keys, self.starts)
        return self._moved(placement.deal, placement.starts)

    def faded(self, share: float) -> "Prior":
        """The same with only a `share` of its `fisher`, so that new rows move it further."""
        return replace(self, fisher=share * self.fisher, rows=share * self.rows)

    def _sources(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The old row of each new one, which for a new ID is its vocabulary's unseen row."""
        exact = [False] * (len(starts) - 1)
        index, by_row = KeyIndex.remap(self.keys, self.starts, True, exact)
        sources = by_row[index.find(keys, starts)]
        sources[starts[:-1]] = self.starts[:-1]
        return sources

    def rows_for(self, embedder: Embedder, site: Site) -> tuple[Tensor, Tensor]:
        """The vector and the `fisher` of each row of the embedder's table."""
        if embedder.keyed:
            return self.vectors, self.fisher
        starts = embedder.index.starts
        sources = self._sources(site.keys_by_row(embedder.index), starts)
        new = np.isin(sources, self.starts)
        new[starts[:-1]] = False
        paging.release()
        old = self.vectors.numpy()
        vectors = paging.empty((len(sources), old.shape[1]), old.dtype)
        for block in paging.blocks(vectors):
            vectors[block] = old[sources[block]]
        paging.release()
        return torch.from_numpy(vectors), self.fisher[sources] * torch.from_numpy(~new)

    def anchor(
        self, embedder: Embedder, site: Site, penalty: float, linear: bool, pull: float
    ) -> None:
        """Give the embedder a table that starts from this one."""
        vectors, fisher = self.rows_for(embedder, site)
        embedder.layer.load_state_dict(self.layer, strict=False)
        table = embedder.layer.get_submodule("table")
        embedder.layer.table = Anchored(
            vectors, fisher, penalty, bool(table.distinct), linear, pull
        )
