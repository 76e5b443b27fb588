"""A running average of a network's weights.

Training keeps its learning rate high, and the noise of that regularises rare rows. The average
removes the noise, so no schedule has to know how long training will last.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from leanrec.host import paging
from leanrec.nn.rows import read_directly
from leanrec.ops.tensors import large_empty, paged_copy, pages

_RECENCY = 3  # snapshot k weighs about k ** _RECENCY


def _copy(tensor: Tensor) -> Tensor:
    if pages(tensor):
        return paged_copy(tensor)
    return large_empty(tensor.shape, tensor.device).copy_(tensor.detach())


def _exchange(live: Tensor, paged: Tensor) -> None:
    """Swap their values. To read the paged one at random would bring it into memory as well."""
    for block in paging.blocks(live, paged):
        values = live[block].clone()
        live[block] = paged[block]
        paged[block] = values


class Average:
    """Holds the average and the best state so far, beside the network's own weights.

    `homes` has each weight's data from before the trainer, which leaves some behind as copies.
    """

    def __init__(self, network: nn.Module, homes: Mapping[Any, Tensor]) -> None:
        self._network = network
        tensors = [*network.parameters(), *network.buffers()]
        self._live = [tensor for tensor in tensors if tensor.is_floating_point()]
        self._mean = [
            _copy(live) if (home := homes.get(live, live)).data_ptr() == live.data_ptr() else home
            for live in self._live
        ]
        self._best: list[Tensor] = []
        self._count = 0
        self._kept = False

    def add(self, blend: Callable[[Tensor, Tensor, float], None]) -> None:
        """Take in the network's present weights, with `Trainer.blend`."""
        self._count += 1
        if self._kept:
            self._mean = [_copy(mean) for mean in self._mean]
            self._kept = False
        for mean, live in zip(self._mean, self._live, strict=True):
            blend(mean, live, (_RECENCY + 1) / (self._count + _RECENCY))

    def _swap(self) -> None:
        for at, live in enumerate(self._live):
            if paging.is_paged(mean := self._mean[at]):
                _exchange(live.data, mean)
            else:
                live.data, self._mean[at] = mean, live.data

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, the network has the averaged weights."""
        self._swap()
        try:
            with read_directly(self._network):  # the trainer's decay is not for these weights
                yield
        finally:
            self._swap()

    def state(self) -> dict[str, Tensor]:
        lists = {"mean": self._mean, "best": self._best}
        named = {f"{k}{at}": one for k, part in lists.items() for at, one in enumerate(part)}
        return named | {"count": torch.tensor(self._count)}

    def names_of(self, weight: Tensor) -> list[str]:
        """Which entries of the `state` are copies of one of the network's weights."""
        at = next(at for at, live in enumerate(self._live) if live is weight)
        return [f"mean{at}", f"best{at}"] if self._best else [f"mean{at}"]

    def restore(self, state: dict[str, Tensor]) -> None:
        for at, mean in enumerate(self._mean):
            paging.copy_into(mean, state[f"mean{at}"])
            if "best0" in state:
                self._best.append(state[f"best{at}"].to(mean.device))
        self._count = int(state["count"])

    def keep(self) -> None:
        """Remember the present average as the best. It is copied only if it changes again."""
        self._best = list(self._mean)
        self._kept = True

    def finish(self) -> None:
        """Give the network the best weights."""
        for live, best in zip(self._live, self._best, strict=True):
            live.data = best
