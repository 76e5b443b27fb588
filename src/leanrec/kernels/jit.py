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

from leanrec.kernels.fork import fork, loop, pool

# Fused multiply-add only. Numba optimises a kernel once more on its way into the cache, so if sums
# could be reordered, a first run would round differently from every later one.
_FAST_MATH = {"contract"}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"fastmath": _FAST_MATH, "error_model": "numpy", "nogil": True}
    compiled = numba.njit(no_cfunc_wrapper=function is not loop, **options)(function)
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
        cls.forked, pool.value = True, 0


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


@functools.cache
def _loop() -> Any:
    whole = numba.int64
    compiled = _compile(loop, parallel=True).get_compile_result(numba.void(whole, whole, whole))
    return numba.types.CompileResultWAP(compiled)


def phased(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that calls `fork`. Its first parameter, the thread count, is filled in.

    OpenMP does not survive a process's fork, so a child such as a DataLoader worker has one thread.
    So has a call with `few`, for work that is shorter than waking the threads.
    """
    compiled = _compile(function)

    @functools.wraps(function)
    def launch(*arguments: Any, few: bool = False) -> Any:
        if few or _Launcher.forked:
            return compiled(1, *arguments)
        with _Launcher.lock:
            if (tasks := thread_count()) > 1 and not pool.value:
                pool.value = _loop().address
            return compiled(tasks, *arguments)

    return launch


def _forking(tasks: int, *arguments: Any) -> None:
    fork(kernel, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


def threaded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that every thread runs. `task` and `tasks` come first, and are filled in."""
    own = function.__code__  # the compile cache knows a function by its file and its name
    code = _forking.__code__.replace(co_filename=own.co_filename, co_firstlineno=own.co_firstlineno)
    kernel = _compile(function, no_cpython_wrapper=True)
    names = {"__name__": function.__module__, "fork": fork, "kernel": kernel}
    whole = types.FunctionType(code, names, function.__name__)
    whole.__qualname__ = f"{function.__qualname__}_forking"
    return functools.wraps(function)(phased(whole))


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, on Python's threads. It gains where serial kernels take the time."""
    if len(items := list(items)) < 2 or _Launcher.forked or thread_count() == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(work, items))


@inline
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of `tasks` threads."""
    return count * task // tasks, count * (task + 1) // tasks


@serial
def aligned(count: int) -> np.ndarray:
    """Empty float32 that starts a cache line. A vector that straddles two is slow to add into."""
    spare = np.empty(count + 16, np.float32)
    first = (64 - numba.int64(spare.ctypes.data) % 64) // 4
    return spare[first : first + count]
