"""Whether this process is a fork, as under `multiprocessing` or gunicorn's `--preload`.

OpenMP's threads do not survive a fork, and a child that waits for them waits for ever. So a child
of a process that may have started them works on one thread.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of a Linux process

_Held = TypeVar("_Held")


def after_fork(action: Callable[[], object]) -> None:
    """Call `action` in each child that is forked from now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def abandon(held: object) -> None:
    """Never free an object of the parent's: it would wait for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


def once_per_process(make: Callable[[], _Held]) -> Callable[[], _Held]:
    """`functools.cache` for an object that has threads. A forked child makes its own."""
    cached = functools.cache(make)

    def forget() -> None:
        if cached.cache_info().currsize:
            abandon(cached())
        cached.cache_clear()

    after_fork(forget)
    return cached


def _may_have_threads() -> bool:
    return "torch" in sys.modules or "numba" in sys.modules


def _was_forked() -> bool:
    """Linux knows of a fork that came before leanrec was imported."""
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


_forked = _may_have_threads() and _was_forked()


def _note_fork() -> None:
    global _forked
    _forked = _may_have_threads()


after_fork(_note_fork)


def forked() -> bool:
    """Whether this process must keep to one thread."""
    return _forked
