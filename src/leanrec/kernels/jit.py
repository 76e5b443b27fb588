"""How kernels are compiled and launched."""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np

# Fused multiply-add only. Numba optimises a kernel once more on its way into the cache, so if sums
# could be reordered, a first run would round differently from every later one.
_FAST_MATH = {"contract"}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(fastmath=_FAST_MATH, error_model="numpy", nogil=True, **options)(function)
    with suppress(RuntimeError):  # no folder can be written: compile in every process
        compiled.enable_caching()
    return compiled


def serial(function: Callable[..., Any]) -> Any:
    """Compile a function that runs on the calling thread. Kernels can call it."""
    return _compile(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small helper into the kernels that call it. It may not make or return an array.

    In return it counts no references, which would cost more than most helpers do.
    """
    return _compile(function, forceinline=True, _nrt=False)


class _Launcher:
    """What every threaded kernel of this process shares."""

    lock = threading.Lock()  # Numba's fallback thread pool takes one caller at a time
    local = threading.local()  # each thread has its own count
    forked = False

    @classmethod
    def after_fork(cls) -> None:
        cls.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Launcher.after_fork)


def thread_count() -> int:
    """Kernels use as many threads as PyTorch does, where that has been imported."""
    if (torch := sys.modules.get("torch")) is None:
        return numba.get_num_threads()
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if getattr(_Launcher.local, "count", 0) != count:  # asking Numba takes two locks
        numba.set_num_threads(count)
        torch.set_num_threads(wanted)  # starting Numba's pool resets it
        _Launcher.local.count = count
    return count


def threaded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that uses `prange`. Its first parameter, the thread count, is filled in.

    OpenMP does not survive `fork`, so a child such as a DataLoader worker runs a serial twin. So
    does a call with `few`, for work that is shorter than waking the threads.
    """
    parallel = _compile(function, parallel=True)
    twin = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    twin.__qualname__ += "_serial"  # the compile cache tells functions apart by name
    alone = _compile(twin)

    @functools.wraps(function)
    def launch(*arguments: Any, few: bool = False) -> Any:
        if few or _Launcher.forked:
            return alone(1, *arguments)
        with _Launcher.lock:
            return parallel(thread_count(), *arguments)

    return launch


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, on Python's threads. It gains where serial kernels take the time."""
    if len(items := list(items)) < 2 or _Launcher.forked or thread_count() == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(work, items))


@inline
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of `tasks` threads."""
    index = numba.int64(task)
    return count * index // tasks, count * (index + 1) // tasks


@serial
def aligned(count: int) -> np.ndarray:
    """Empty float32 that starts a cache line. A vector that straddles two is slow to add into."""
    spare = np.empty(count + 16, np.float32)
    first = (64 - numba.int64(spare.ctypes.data) % 64) // 4
    return spare[first : first + count]
