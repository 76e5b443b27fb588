"""`allocation.allocate` for a table that is sharded over the ranks.

Rank 0 designs a vocabulary's axes and tiers on a sample of every shard. Each rank then puts its own
rows in their tiers, and only the rows that are kept travel. Every rank ends with the same shares.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.placement import Placement
from leanrec.nn import allocation
from leanrec.nn.allocation import Share
from leanrec.nn.tiers import SAMPLED_ROWS, Design, Table, design, sampled
from leanrec.storage.tiered import Group

_FAR_OVER = 2  # times the budget. Past that, a size is estimated and no keys are gathered.


@dataclass(kw_only=True)
class ShardedTable(Table):
    """A sample of a vocabulary's rows that is the same on every rank, or all of a small one."""

    world: ProcessGroup
    shard: Table | None
    """This rank's rows, if the sample is not all of them."""


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """The ranks' arrays, with an entry for each row, of which only rank 0's has its unseen row."""
    return np.concatenate([parts[0][:1], *(part[1:] for part in parts)])


def of_whole(table: Table, world: ProcessGroup) -> ShardedTable:
    """For a vocabulary that every rank has gathered."""
    return ShardedTable(**vars(table), world=world, shard=None)


def of_shard(shard: Table, world: ProcessGroup) -> ShardedTable:
    """For one that is too large for that."""
    own = sampled(shard, SAMPLED_ROWS // world.size)
    parts = world.gather(own)
    by_row: dict[str, Any] = {
        name: joined([getattr(part, name) for part in parts])
        for name in ("values", "weights", "stands_for")
    }
    sample = replace(parts[0], keys=np.concatenate([part.keys for part in parts]), **by_row)
    return ShardedTable(**vars(sample), world=world, shard=shard)


class _ShardedShare(Share):
    """The ranks' kept rows, one rank after another. Nothing travels until it is asked for."""

    def __init__(self, own: Share, world: ProcessGroup) -> None:
        self._own = own
        self._world = world
        self.table = own.table
        self.design = own.design
        self.damage, self.bits = world.all_reduce(np.array([own.damage, own.bits])).tolist()

    @cached_property
    def _placement(self) -> Placement:
        return Placement.of_shards(self._world, np.array([0, len(self._own.kept)]))

    @cached_property
    def kept(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(self._placement.whole_starts[-1], dtype=np.int32)

    @cached_property
    def tiers(self) -> np.ndarray:  # type: ignore[override]
        return self._placement.collect(self._own.tiers, everywhere=True)

    def keys(self) -> np.ndarray:
        return self._placement.collect(self._own.keys(), everywhere=True)

    def group(self, order: np.ndarray) -> Group:
        rows = np.empty_like(order)
        rows[order] = np.arange(len(order))
        placement = replace(self._placement, places=rows[self._placement.places])
        own = self._own.group(np.arange(len(self._own.kept)))
        coordinates = placement.collect(own.coordinates, everywhere=True)
        weights = placement.collect(own.weights, everywhere=True)
        return replace(self.outline(order), coordinates=coordinates, weights=weights)


def _design(table: Table, price: float) -> Design:
    assert isinstance(table, ShardedTable)
    found = table.world.broadcast(None if table.world.rank else design(table, price))
    assert found
    return found


def _share(table: Table, design: Design, price: float) -> Share:
    assert isinstance(table, ShardedTable)
    if table.shard is not None:
        return _ShardedShare(allocation.share(table.shard, design, price), table.world)
    own = allocation.share(table, design, price)  # another processor may round it otherwise
    return Share(table, design, *table.world.broadcast((own.kept, own.tiers, own.damage, own.bits)))


def allocate(
    tables: list[Table], size: Callable[[list[Share]], int], budget: float, tolerance: float
) -> list[Share] | None:
    """`allocation.allocate`, which every rank must call."""

    def bounded(shares: list[Share]) -> int:
        about = int(sum(one.bits for one in shares if isinstance(one, _ShardedShare)) / 8)
        return about if about > _FAR_OVER * budget else size(shares)

    return allocation.allocate(tables, bounded, budget, tolerance, _design, _share)
