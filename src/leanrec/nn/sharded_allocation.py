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
from leanrec.nn import allocation, paged_allocation
from leanrec.nn.allocation import Share, Table
from leanrec.nn.paged_allocation import SAMPLED_ROWS, Placed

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
    own = paged_allocation.sample(shard, SAMPLED_ROWS // world.size)
    if own.stands_for is None:
        own = replace(own, stands_for=np.ones(len(own.values)))
    parts = world.gather(own)
    by_row: dict[str, Any] = {
        name: joined([getattr(part, name) for part in parts])
        for name in ("values", "weights", "stands_for")
    }
    sample = replace(parts[0], keys=np.concatenate([part.keys for part in parts]), **by_row)
    return ShardedTable(**vars(sample), world=world, shard=shard)


class _ShardedShare(Share):
    """The ranks' kept rows, one rank after another. Nothing travels until it is asked for."""

    def __init__(self, own: Placed, world: ProcessGroup) -> None:
        self._own = own
        self._world = world
        self.damage, self.bits = world.all_reduce(np.array([own.damage, own.bits])).tolist()

    @cached_property
    def _placement(self) -> Placement:
        return Placement.of_shards(self._world, np.array([0, len(self._own.kept)]))

    @cached_property
    def kept(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(self._placement.whole_starts[-1], dtype=np.int32)

    @cached_property
    def group(self) -> allocation.Group:  # type: ignore[override]
        group = self._own.group
        return replace(group, tiers=self._placement.collect(group.tiers, everywhere=True))

    def keys(self, table: Table) -> np.ndarray:
        own = np.append(0, self._own.keys(self._own.table))
        return self._placement.collect(own, everywhere=True)[1:]

    def coordinates(self, order: np.ndarray) -> np.ndarray:
        rows = np.empty_like(order)
        rows[order] = np.arange(len(order))
        placement = replace(self._placement, places=rows[self._placement.places])
        own = self._own.coordinates(np.arange(len(self._own.kept)))
        return placement.collect(own, everywhere=True)


def _share(table: Table, price: float) -> Share:
    assert isinstance(table, ShardedTable)
    world = table.world
    choice = world.broadcast(None if world.rank else allocation.choose(table, price))
    assert choice
    if table.shard is None:
        return choice.share
    return _ShardedShare(paged_allocation.place(table.shard, choice, price), world)


def allocate(
    tables: list[Table], size: Callable[[list[Share]], int], budget: float, tolerance: float
) -> list[Share] | None:
    """`allocation.allocate`, which every rank must call."""

    def bounded(shares: list[Share]) -> int:
        about = int(sum(one.bits for one in shares if isinstance(one, _ShardedShare)) / 8)
        return about if about > _FAR_OVER * budget else size(shares)

    return allocation.allocate(tables, bounded, budget, tolerance, _share)
