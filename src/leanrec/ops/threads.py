"""How many threads work, and how they wait for each other.

GNU OpenMP's threads spin while they wait. That is fastest on idle cores, and several times slower
where another process takes one of them. It stops spinning when it has more threads than there are
cores. So while the cores are crowded, a second pool of threads is kept asleep.
No result depends on this.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from leanrec.host.threads import asked, usable_threads

_INTERVAL = 0.1  # seconds
_LONGEST_HOLD = 4
_CROWDED = 0.3  # of an interval, spent waiting for a core


def _queued() -> float:
    """The seconds for which this process's threads have waited for a core, where Linux says."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # the thread has ended
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


def _hold_pool(stop: threading.Event, seconds: float) -> None:
    """A parallel operation starts an OpenMP pool, which lasts as long as this thread does."""
    torch.zeros(2**17).add_(1)
    stop.wait(seconds)


def _watch(stop: threading.Event) -> None:
    """The first holds are short, because the process's own threads can crowd it for a moment."""
    before = _queued()
    hold = _INTERVAL
    while not stop.wait(_INTERVAL):
        crowded = _queued() - before >= _CROWDED * _INTERVAL
        hold = min(2 * hold, _LONGEST_HOLD) if crowded else _INTERVAL
        if crowded:
            holder = threading.Thread(target=_hold_pool, args=(stop, hold))
            holder.start()
            holder.join()
        before = _queued()


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Run PyTorch and the kernels on `count` threads. With None, on `usable_threads`."""
    before = torch.get_num_threads()
    token = asked.set(count or usable_threads())
    torch.set_num_threads(usable_threads())
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(stop,))
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
        asked.reset(token)
        torch.set_num_threads(before)
