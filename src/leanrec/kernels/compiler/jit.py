"""How kernels are compiled and launched.

A decorator says where a function runs: `inline` inside its caller, `serial` on the calling thread,
and `threaded` once on each thread, which takes its `share` of the work. A `phased` kernel forks
several times, for work in which every thread must finish one part before any starts the next.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np

from leanrec.host.forking import after_fork
from leanrec.host.threads import usable_threads
from leanrec.kernels.compiler import cache, numba_internals
from leanrec.kernels.compiler.fork import fork, loop, pool
from leanrec.kernels.compiler.lowering import PORTABLE
from leanrec.kernels.compiler.pipelines import CalleeCompiler, EntryCompiler

# Fused multiply-add only. Numba optimises a kernel once more on its way into the cache, so if sums
# could be reordered, a first run would round differently from every later one.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(**_OPTIONS, **options)(function)
    cache.enable(compiled)
    return compiled


class Kernel:
    """A function that Python and other kernels can call. Each way is compiled when first needed."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self._options = options | numba_internals.NO_C_WRAPPER

    @functools.cached_property
    def entry(self) -> Any:
        """As Python calls it: machine code, which is kept between runs."""
        return _cached(self.py_func, pipeline_class=EntryCompiler, **self._options)

    @functools.cached_property
    def callee(self) -> Any:
        """As a kernel calls it: LLVM code, which becomes part of that kernel."""
        options = _OPTIONS | self._options | numba_internals.NO_PYTHON_WRAPPER
        if PORTABLE:  # no pass may run, nor anything be inlined, until the target is known
            return numba.njit(**options | numba_internals.CODE_ONLY)(self.py_func)
        compiled = numba.njit(pipeline_class=CalleeCompiler, **options)(self.py_func)
        if options.get("forceinline"):
            numba_internals.ignore_constants(compiled)
        return compiled

    @property
    def _numba_type_(self) -> Any:
        return numba.typeof(self.callee)

    def __call__(self, *arguments: Any) -> Any:
        return self.entry(*arguments)


def serial(function: Callable[..., Any]) -> Any:
    """Compile a function that runs on the calling thread. Kernels can call it."""
    return Kernel(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small helper into the kernels that call it. It may not make or return an array.

    In return it counts no references, which would cost more than most helpers do.
    """
    return Kernel(function, forceinline=True, **numba_internals.NO_REFERENCE_COUNTS)


class OneSignature:
    """A serial kernel for a caller whose arguments always have the types of its first call.

    Numba looks at every argument's type in every call, which can take longer than a small kernel.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._kernel.entry.compile(tuple(map(numba.typeof, arguments)))
        return self._compiled(*arguments)


class _Launcher:
    """What every threaded kernel of this process shares."""

    lock = threading.Lock()  # Numba's fallback thread pool takes one caller at a time
    local = threading.local()  # each thread has its own count


def _stop_pool() -> None:
    pool.value = 0


after_fork(_stop_pool)


def thread_count() -> int:
    """How many tasks a threaded kernel has: `usable_threads`, as far as Numba's pool goes."""
    return min(usable_threads(), numba.config.NUMBA_NUM_THREADS)


def _start_threads(count: int) -> None:
    """Have the calling thread's kernels run on `count` threads."""
    if getattr(_Launcher.local, "count", 0) != count:  # asking Numba takes two locks
        torch = sys.modules.get("torch")
        before = torch and torch.get_num_threads()
        numba.set_num_threads(count)
        if torch and torch.get_num_threads() != before:  # starting Numba's pool resets it
            torch.set_num_threads(before)
        _Launcher.local.count = count
    if not pool.value:
        pool.value = _loop().address


@functools.cache
def _loop() -> Any:
    signature = numba.void(numba.int64, numba.int64, numba.int64)
    compiled = numba_internals.compile_for(_cached(loop, parallel=True), signature)
    return numba_internals.first_class(compiled)


def phased(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that calls `fork`. Its first parameter, the thread count, is filled in.

    A call with `few` has one thread, for work that is shorter than waking the others.
    """
    compiled = Kernel(function)

    @functools.wraps(function)
    def launch(*arguments: Any, few: bool = False) -> Any:
        if few or (tasks := thread_count()) == 1:
            return compiled.entry(1, *arguments)
        with _Launcher.lock:
            _start_threads(tasks)
            return compiled.entry(tasks, *arguments)

    return launch


def _forking(tasks: int, *arguments: Any) -> None:
    fork(kernel, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


def threaded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that every thread runs. `task` and `tasks` come first, and are filled in."""
    own = function.__code__  # the compile cache knows a function by its file and its name
    code = _forking.__code__.replace(co_filename=own.co_filename, co_firstlineno=own.co_firstlineno)
    kernel = Kernel(function)
    names = {"__name__": function.__module__, "fork": fork, "kernel": kernel}
    whole = types.FunctionType(code, names, function.__name__)
    whole.__qualname__ = f"{function.__qualname__}_forking"
    return functools.wraps(function)(phased(whole))


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, on Python's threads. It gains where serial kernels take the time."""
    if len(items := list(items)) < 2 or thread_count() == 1:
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
