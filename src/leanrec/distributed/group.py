"""The processes that train one model together. Most runs have one."""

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
class ProcessGroup:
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

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`."""
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum of every rank's `values`."""
        return np.sum(self.gather(values), 0) if self.size > 1 else values


SINGLE = ProcessGroup()


def _whole_number(variable: str) -> int:
    if not (text := os.environ.get(variable, "")).strip().isdecimal():
        raise OptionError(
            f"{variable} must be a whole number for training on several processes, not {text!r}. "
            "Start the run with torchrun, or unset WORLD_SIZE to train alone."
        )
    return int(text)


def launched() -> ProcessGroup:
    """The group that `torchrun` started, or `SINGLE`. `RANK` alone is some other program's."""
    if not os.environ.get("WORLD_SIZE") or (size := _whole_number("WORLD_SIZE")) < 2:
        return SINGLE
    if (rank := _whole_number("RANK")) >= size:
        raise OptionError(f"RANK is {rank}, and must be below WORLD_SIZE, which is {size}.")
    return ProcessGroup(rank, size)


@contextmanager
def joined(wanted: bool, device: "torch.device") -> Iterator[ProcessGroup]:
    """The launched group if it is `wanted`, connected by Gloo for the CPU and NCCL for GPUs."""
    world = launched() if wanted else SINGLE
    if world.size == 1:
        yield world
        return
    import torch.distributed

    if torch.distributed.is_initialized():
        yield world
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if name not in os.environ:
            raise OptionError(f"WORLD_SIZE is set, but {name} is not. Start the run with torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield world
    finally:
        torch.distributed.destroy_process_group()
