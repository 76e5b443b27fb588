"""The processes that train one model together. Most runs have a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from leanrec.errors import OptionError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """Rank 0's `value`."""
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of every rank's `values`."""
        return np.sum(self.gather(values), 0) if self.size > 1 else values


ALONE = Team()


def launched() -> Team:
    """The team that `torchrun` started, or a team of one."""
    return Team(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


@contextmanager
def joined(wanted: bool, device: "torch.device") -> Iterator[Team]:
    """The launched team if it is `wanted`, connected by Gloo for the CPU and NCCL for GPUs."""
    team = launched() if wanted else ALONE
    if team.size == 1:
        yield team
        return
    import torch.distributed

    if torch.distributed.is_initialized():
        yield team
        return
    if "MASTER_ADDR" not in os.environ:
        raise OptionError("WORLD_SIZE is set, but MASTER_ADDR is not. Start the run with torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield team
    finally:
        torch.distributed.destroy_process_group()
