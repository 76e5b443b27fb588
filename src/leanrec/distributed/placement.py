"""Moving rows between a table's shards and the whole table, as files hold it.

The rows travel in blocks and a large whole is paged, so no rank needs the memory for it. In a shard
as in the whole, vocabularies begin at `starts`, each with a row that belongs to no key.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.route import Route, owners_of
from leanrec.host import paging

_BLOCK = 65_536  # rows
_PAGED_BYTES = 2**22


def _large_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    is_large = math.prod(shape) * dtype.itemsize >= _PAGED_BYTES
    return paging.mapped(shape, dtype) if is_large else np.empty(shape, dtype)


def _blocks(world: ProcessGroup, rows: int) -> Iterator[slice]:
    """As many on every rank. Those past a rank's own `rows` are empty."""
    return (slice(at, at + _BLOCK) for at in range(0, max(world.gather(rows)), _BLOCK))


@dataclass(frozen=True)
class Placement:
    """Where one rank's rows lie in the whole table."""

    world: ProcessGroup
    places: np.ndarray
    """For each of the shard's rows. The ranks' first rows of a vocabulary have one place."""
    starts: np.ndarray
    whole_starts: np.ndarray

    @classmethod
    def of_shards(cls, world: ProcessGroup, starts: np.ndarray) -> Self:
        """For the whole in which each vocabulary has its ranks' rows one after another."""
        sizes = np.array(world.gather(np.diff(starts) - 1))
        whole_starts = np.r_[0, np.cumsum(sizes.sum(0) + 1)]
        shifts = whole_starts[:-1] + sizes[: world.rank].sum(0) - starts[:-1]
        places = np.arange(starts[-1]) + np.repeat(shifts, np.diff(starts))
        places[starts[:-1]] = whole_starts[:-1]
        return cls(world, places, starts, whole_starts)

    @classmethod
    def of_whole(cls, world: ProcessGroup, keys: np.ndarray, whole_starts: np.ndarray) -> Self:
        """For the shards of rank 0's table, which has these `keys`. The other ranks' are unread."""
        whole_starts = world.broadcast(whole_starts)
        parts = []
        for first, last in pairwise(whole_starts):
            places = [np.array([first])]
            for at in range(first + 1, last, _BLOCK):
                rows = np.arange(at, at if world.rank else min(at + _BLOCK, last))
                places.append(Route(world, owners_of(keys[rows], world)).send(rows))
                paging.release_one(keys)
            parts.append(np.concatenate(places))
        return cls(world, np.concatenate(parts), np.cumsum([0, *map(len, parts)]), whole_starts)

    def collect(self, shard: np.ndarray, everywhere: bool = False) -> np.ndarray:
        """The whole array on rank 0, or `everywhere`. The other ranks get an empty one."""
        world = self.world
        rows = self.whole_starts[-1] if everywhere or not world.rank else 0
        whole = _large_empty((int(rows), *shard.shape[1:]), shard.dtype)
        for block in _blocks(world, len(shard)):
            own = self.places[block]
            for rank in range(world.size if everywhere else 1):
                route = Route(world, np.full(len(own), rank))
                places = route.send(own)
                whole[places] = route.send(shard[block])
            paging.release_one(whole)
            paging.release_one(shard)
        firsts = world.broadcast(shard[self.starts[:-1]])
        if rows:
            whole[self.whole_starts[:-1]] = firsts
        return whole

    def deal(self, whole: np.ndarray) -> np.ndarray:
        """This rank's rows of rank 0's array. The other ranks' is unread."""
        world = self.world
        like = world.broadcast(whole[:0].copy())
        whole = like if world.rank else whole
        shard = paging.empty((len(self.places), *like.shape[1:]), like.dtype)
        for block in _blocks(world, len(shard)):
            own = self.places[block]
            route = Route(world, np.zeros_like(own))
            shard[block] = route.reply(whole[route.send(own)])
            paging.release_one(whole)
            paging.release_one(shard)
        return shard
