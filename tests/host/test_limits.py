"""A container's limits, read from pretend files of the kernel, and the variables of a launcher."""

import os
import sys

import pytest
import torch

import leanrec
from leanrec.dataset.memory import Allowance
from leanrec.distributed.group import ProcessGroup, launched
from leanrec.host import limits
from leanrec.host.threads import usable_threads
from leanrec.ops.threads import threads

V2 = ["/ {}/all rw - cgroup2 cgroup2 rw"]
V1 = ["/docker/x {}/cpu rw - cgroup cgroup rw,cpu,cpuacct", "/ {}/mem rw - cgroup cgroup rw,memory"]
CONTAINERS = {
    "v2": ("0::/", V2, {"all/memory.max": 4 * 10**9, "all/cpu.max": "250000 100000"}),
    "v2, limited from above": (
        "0::/pod/box",
        V2,
        {
            "all/pod/memory.max": 4 * 10**9,
            "all/pod/cpu.max": "300000 100000",
            "all/pod/box/memory.max": "max",
            "all/pod/box/cpu.max": "max 100000",
        },
    ),
    "v1": (
        "4:memory:/job\n2:cpu,cpuacct:/docker/x\n0::/",
        V1,
        {
            "mem/memory.limit_in_bytes": 2**63 - 4096,
            "mem/job/memory.limit_in_bytes": 4 * 10**9,
            "cpu/cpu.cfs_quota_us": 150_000,
            "cpu/cpu.cfs_period_us": 50_000,
        },
    ),
}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process in a container, on a machine of 64 processors and 256 GB."""

    def contain(groups, mounts, files):
        lines = "".join(f"30 20 0:26 {mount.format(tmp_path)}\n" for mount in mounts)
        for name, text in (files | {"cgroup": groups, "mountinfo": lines}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")

    machine = {"SC_PHYS_PAGES": 256 * 10**6, "SC_PAGE_SIZE": 1000}
    monkeypatch.setattr(os, "sysconf", machine.get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(limits, "cpu_quota", limits.cpu_quota.__wrapped__)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return contain


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_defaults_follow_the_container(contain, name):
    contain(*CONTAINERS[name])
    assert Allowance.of(None) == Allowance.of(2 * 10**9)
    assert limits.cpus() == 3


def test_without_a_limit_they_follow_the_machine(contain):
    assert (limits.memory(), limits.cpus()) == (256 * 10**9, 64)
    contain("2:cpu,cpuacct:/docker/x", V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 9})
    assert (limits.memory(), limits.cpus()) == (256 * 10**9, 64)


def test_a_count_that_is_asked_for_wins_over_the_limit(contain, monkeypatch):
    contain(*CONTAINERS["v2"])
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        for asked, wanted in ((None, 3), (5, 5)):
            with threads(asked):
                assert torch.get_num_threads() == usable_threads() == wanted
        monkeypatch.setenv("OMP_NUM_THREADS", "8")
        assert torch.get_num_threads() == usable_threads() == 8
    finally:
        torch.set_num_threads(before)


def test_without_pytorch_the_count_is_the_variable_or_the_limit(contain, monkeypatch):
    contain(*CONTAINERS["v2"])
    monkeypatch.delitem(sys.modules, "torch")
    assert usable_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "5,1")
    assert usable_threads() == 5


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"RANK": "1"}, ProcessGroup()),
        ({"RANK": "sergeant"}, ProcessGroup()),
        ({"RANK": "3", "WORLD_SIZE": "1"}, ProcessGroup()),
        ({"RANK": "1", "WORLD_SIZE": "2"}, ProcessGroup(1, 2)),
        ({"WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "must be below WORLD_SIZE"),
    ],
)
def test_a_team_needs_both_variables(monkeypatch, variables, wanted):
    monkeypatch.setattr(os, "environ", variables)
    if isinstance(wanted, ProcessGroup):
        assert (launched().rank, launched().size) == (wanted.rank, wanted.size)
    else:
        with pytest.raises(leanrec.OptionError, match=wanted):
            launched()
