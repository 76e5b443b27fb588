"""A table whose rows are dealt over the ranks by their keys.

Each rank has an ordinary table of the keys that it owns. Row `r` of rank `k` has the ID
`r * world.size + k`. Every rank's table has unseen rows, but only those of rank 0 are read.
"""

from itertools import pairwise
from typing import Self

import numpy as np
import torch

from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.route import Route, owners_of
from leanrec.errors import OptionError
from leanrec.storage.keyindex import KeyIndex

_MOST_IDS = 2**31 - 1


class ShardIndex(KeyIndex):
    """The exact index of one rank's shard. `find` knows only that rank's keys and rows."""

    world: ProcessGroup
    unseen: np.ndarray
    """The ID of each vocabulary's unseen row."""

    @classmethod
    def of(cls, keys: list[np.ndarray], world: ProcessGroup) -> Self:
        """From each vocabulary's keys that this rank owns."""
        index = cls.build(keys, [False] * len(keys))
        if max(world.gather(index.rows)) * world.size > _MOST_IDS:
            raise OptionError(f"A table holds at most {_MOST_IDS:,} IDs. Raise --min-count.")
        index.world = world
        index.unseen = world.broadcast(index.starts[:-1]) * world.size
        return index

    def ids(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The int32 ID of any rank's keys, whose vocabularies begin at `starts`."""
        world = self.world
        ids = np.empty(len(keys), np.int32)
        for vocab, (first, last) in enumerate(pairwise(starts)):
            route = Route(world, owners_of(keys[first:last], world))
            rows = self.find_in(vocab, route.send(keys[first:last]))
            has_row = rows != self.starts[vocab]
            found = np.where(has_row, rows * world.size + world.rank, self.unseen[vocab])
            route.reply(found.astype(np.int32), ids[first:last])
        return ids


def world_of(index: KeyIndex | None) -> ProcessGroup | None:
    """The ranks over which a table is sharded, if it is."""
    return index.world if isinstance(index, ShardIndex) else None


class ShardLookup:
    """One look-up of distinct `ids`, which every rank makes at once.

    Making it sends the IDs to their owners. Each owner then looks up its `rows` as it likes, and
    `vectors` sends those back.
    """

    def __init__(self, world: ProcessGroup, ids: np.ndarray) -> None:
        rows, owners = np.divmod(ids.astype(np.int32), world.size)
        self._route = Route(world, owners)
        rows, self._places = np.unique(self._route.send(rows), return_inverse=True)
        self.rows = rows.astype(np.int64)
        """Those of this rank's table that any rank has asked for, in order."""

    def vectors(self, values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """From the `values` of this rank's `rows` to the vectors of its `ids`."""
        return self._route.reply(values.take(self._places, 0), out)

    def grads(self, vector_grads: np.ndarray) -> np.ndarray:
        """`vectors` backwards: the gradient of the `rows`, summed over the ranks in their order."""
        arrived = torch.from_numpy(self._route.send(vector_grads))
        sums = arrived.new_zeros(len(self.rows), arrived.shape[1])
        return sums.index_add_(0, torch.from_numpy(self._places), arrived).numpy()
