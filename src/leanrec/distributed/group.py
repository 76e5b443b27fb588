"""The processes that train one model together. Most runs have one."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from leanrec.errors import OptionError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(eq=False)
class ProcessGroup:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    sent: int = field(default=0, repr=False)
    """The bytes that this rank has given to `all_to_all` and `start_all_reduce`."""

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def share(self, count: int) -> tuple[int, int]:
        """Where this rank's part of so many items starts and stops."""
        return count * self.rank // self.size, count * (self.rank + 1) // self.size

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """Every rank's `parts`, end to end."""
        return np.concatenate([part for own in self.gather(parts) for part in own])

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`."""
        if self.size == 1:
            return value
        import torch.distributed

        values = [value]
        torch.distributed.broadcast_object_list(values, 0)
        return values[0]

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum of every rank's `values`."""
        return np.sum(self.gather(values), 0) if self.size > 1 else values

    def start_all_reduce(self, values: np.ndarray) -> Callable[[], object]:
        """Start to replace `values` by their sum over the ranks. Call the result to wait for it."""
        import torch.distributed

        self.sent += values.nbytes
        return torch.distributed.all_reduce(torch.from_numpy(values), async_op=True).wait

    def all_to_all(self, values: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        """Give each rank `k` the next `sent[k]` of the `values`, and take `received[k]` from it."""
        if self.size == 1:
            return values
        import torch.distributed

        values = np.ascontiguousarray(values)
        out = np.empty((received.sum(), *values.shape[1:]), values.dtype)
        self.sent += values[sent[self.rank] :].nbytes
        torch.distributed.all_to_all_single(
            torch.from_numpy(out), torch.from_numpy(values), received.tolist(), sent.tolist()
        )
        return out

    def in_step(self, items: Iterable[T]) -> Iterator[T | None]:
        """The items, and then None for as long as another rank has more."""
        items = iter(items)
        while any(self.gather((item := next(items, None)) is not None)):
            yield item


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
