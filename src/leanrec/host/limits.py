"""The processors and the memory that this process may use: less than the machine's, in a container.

Linux limits a process through its control group (cgroup) and through each group above that one.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def _text(path: Path) -> str:
    """What a file of the kernel says. Nothing, on a system that has no such file."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's groups that can limit `controller`, in cgroup v1 and v2."""
    groups = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = system.split()
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        yield Path(mount_point)
        if groups[kind].is_relative_to(root):
            steps = groups[kind].relative_to(root).parts
            yield from (Path(mount_point, *steps[: depth + 1]) for depth in range(len(steps)))


def memory() -> int | None:
    """The bytes that this process may hold, if the system says."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [int(word) for word in _text(folder / name).split() if word.isdecimal()]
    return min((limit for limit in limits if limit > 0), default=None)


@cache
def cpu_quota() -> int | None:
    """How many processors' time the cgroups allow, rounded up, if they set a limit."""
    quotas = []
    for folder in _folders("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match [word for name in names for word in _text(folder / name).split()]:
            case [quota, period] if quota.isdecimal():  # no limit is written as max or -1
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def cpus() -> int:
    """How many processors this process can keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (allowed, cpu_quota())), default=1)
