"""Sending items to the ranks that own them, and answers back."""

import numpy as np

from leanrec.distributed.group import ProcessGroup
from leanrec.kernels.ids.hashing import mixed


def owners_of(keys: np.ndarray, world: ProcessGroup) -> np.ndarray:
    """The rank that owns each key. The hash's low bits are left for slicing one rank's keys."""
    return ((mixed(keys) >> np.uint64(32)) % np.uint64(world.size)).astype(np.uint16)


class Route:
    """The way of some items to their `owners`. Every rank makes one, and the same calls on it."""

    def __init__(self, world: ProcessGroup, owners: np.ndarray) -> None:
        self._world = world
        self._order = np.argsort(owners.astype(np.uint16, copy=False), kind="stable")
        self._sent = np.bincount(owners, minlength=world.size)
        ones = np.ones(world.size, np.int64)
        self.received = world.all_to_all(self._sent, ones, ones)
        """How many items each rank sends to this one."""

    def send(self, values: np.ndarray) -> np.ndarray:
        """From a value for each item, to those of the items that arrive here, rank after rank."""
        return self._world.all_to_all(values.take(self._order, 0), self._sent, self.received)

    def reply(self, answers: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """From an answer for each item that arrives here, to those for this rank's own items."""
        returned = self._world.all_to_all(answers, self.received, self._sent)
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        return returned.take(places, 0, out, mode="clip")  # checking would copy `out`
