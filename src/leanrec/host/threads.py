"""How many threads leanrec works on."""

import os
import sys
from contextvars import ContextVar

from leanrec.host import limits
from leanrec.host.forking import forked

asked: ContextVar[int | None] = ContextVar("asked", default=None)
"""The `threads` option of the run that this thread is in."""


def _from_environment() -> int | None:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def usable_threads() -> int:
    """The count that was asked for, and otherwise PyTorch's, within the container's limit.

    `OMP_NUM_THREADS` counts as asking, and holds where PyTorch has not been imported too.
    """
    if forked():
        return 1
    if count := asked.get():
        return count
    if (torch := sys.modules.get("torch")) is None:
        return _from_environment() or limits.cpus()
    return min(torch.get_num_threads(), sys.maxsize if _from_environment() else limits.cpus())


def set_for_process(count: int | None, processes: int = 1) -> None:
    """Set the threads of PyTorch, Arrow and ONNX Runtime, none of which may be imported yet.

    Only the command does this. With no `count`, `processes` share what the container allows.
    """
    if count is None and not _from_environment() and (processes > 1 or limits.cpu_quota()):
        count = max(limits.cpus() // processes, 1)
    if count:
        os.environ["OMP_NUM_THREADS"] = str(count)
