"""The site of a table that is sharded over the ranks, and the table made whole to be saved."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from leanrec.dataset.vocab.sharding import is_owned, most_frequent
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.distributed.placement import Placement
from leanrec.distributed.sharding import ShardIndex
from leanrec.host import paging
from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Site
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.quantized import as_array
from leanrec.nn.rows import Rows
from leanrec.storage.keyindex import KeyIndex


@dataclass(frozen=True)
class ShardSite(Site):
    """Its dictionary has the keys that this rank owns, and so its indexes are those of a shard.

    Counts of IDs are of all the ranks, which must make the same calls on it.
    """

    world: ProcessGroup = SINGLE

    @property
    def ids(self) -> int:
        return sum(self.world.gather(super().ids))

    def _top(self, count: int) -> Vocabulary:
        return most_frequent(self.dictionary, count, self.min_count, self.world)

    def whole(self, count: int) -> Site:
        if self.budget is not None:  # a table of so many is already far too large to be chosen
            count = min(count, 2 * self.budget // self.width + 1)
        return Site(self._top(count), self.width, self.min_count, self.budget)

    def _index_of(self, shard: Vocabulary) -> ShardIndex:
        return ShardIndex.of(shard.split(shard.keys), self.world)

    def index(self, count: int) -> KeyIndex:
        if not count:  # there is nothing to shard
            return self.dictionary.index(np.zeros(len(self.dictionary.keys), bool), self.budgeted)
        if count >= self.ids:
            return self.full_index()
        top = self._top(count)
        return self._index_of(top.where(is_owned(top, self.world)))

    def full_index(self) -> KeyIndex:
        return self._index_of(self.dictionary.where(self.dictionary.frequent(self.min_count)))


def gathered(embedder: Embedder, site: Site) -> Embedder:
    """A plain table's embedder, whole on every rank, as one process would have it.

    That turns paging on, so that the whole and its file's copies need not fit in a rank's memory.
    """
    if not (world := embedder.world):
        return embedder
    paging.turn_on()
    placement = Placement.of_shards(world, embedder.index.starts)
    keys = placement.collect(site.keys_by_row(embedder.index), everywhere=True)
    lossy = [site.budgeted and hashed for hashed in site.dictionary.hashed]
    index, sources = KeyIndex.remap(keys, placement.whole_starts, True, lossy)
    rows = np.empty_like(sources)
    rows[sources] = np.arange(len(sources))
    placement = replace(placement, places=rows[placement.places], whole_starts=index.starts)
    del keys, sources, rows
    table = Rows(0, 0, distinct=True)
    values = as_array(embedder.layer.get_parameter("table.weight"))
    table.weight.data = torch.from_numpy(placement.collect(values, everywhere=True))
    return Embedder(index, TableEmbedding.of(table), embedder.bits)
