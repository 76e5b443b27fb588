"""Two ranks under torchrun beside one process, with one thread each, on generated logs.

    python benchmarks/ranks.py FOLDER [speed] [memory] [capacity] [table] [auto] [--namespaces]

The logs are written to FOLDER, unless they are there already. With --namespaces, which needs root
and iproute2, the ranks are also timed as two nodes in network namespaces that a veth pair joins.
"""

import ctypes
import mmap
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import ids_memory
import pyarrow as pa
import pyarrow.parquet as pq
from command import LEANREC, Targets, auc, run, table

from leanrec.dataset.synthetic import click_log

TORCHRUN = LEANREC.with_name("torchrun")
TWO_RANKS = [TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
SPACES = ("leanrec0", "leanrec1")
CLICKS = {"train/0": 1_250_000, "train/1": 1_250_000, "valid": 50_000, "test": 200_000}
TIMED = "--label click --model deepfm --dim 16 --hidden 400,400,400 --l2 4e-5 --epochs 1"
TIMED += " --lr 0.001"  # at the default rate, one epoch's AUC depends mostly on the seed
WEIGHED = "--label label --model fm --l2 2e-5 --epochs 1 --memory 12GB"
CRAMPED = "--label label --model fm --dim 16 --l2 2e-5 --epochs 1 --memory 2GB"
NARROW, WIDE = 16, 48
BUDGETS = {"table": [], "auto": ["--budget=5MB"]}


def write(folder, many_ids):
    (folder / "train").mkdir(parents=True, exist_ok=True)
    for seed, (name, rows) in enumerate(CLICKS.items()):
        if not (path := folder / f"{name}.parquet").exists():
            pq.write_table(pa.Table.from_batches(part for part, _ in click_log(rows, seed)), path)
    ids_memory.write(folder / "ids", files=1)
    ids_memory.write(folder / "many-ids", files=10 * many_ids)


def alone(line):
    return run(LEANREC, *line)


def two_ranks(line):
    """Its peak is that of the rank with the higher one."""
    return run(*TWO_RANKS, "-m", "leanrec", *line)


def across_namespaces(line):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for name in SPACES:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run(*"ip link add wire netns {} type veth peer name wire netns {}".format(*SPACES).split())
        nodes = []
        for rank, name in enumerate(SPACES):
            for step in (
                f"address add 10.77.0.{rank + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                run("ip", "-n", name, *step.split())
            node = [
                "ip",
                "netns",
                "exec",
                name,
                "env",
                "GLOO_SOCKET_IFNAME=wire",
                TORCHRUN,
                "--nnodes=2",
            ]
            nodes.append(
                [*node, f"--node-rank={rank}", "--master-addr=10.77.0.1", "-m", "leanrec", *line]
            )
        return next(iter(list(pool.map(lambda node: run(*node), nodes))))


def command(rows, options, embedding, model):
    method = [f"--embedding={embedding}", *BUDGETS[embedding]]
    return ["train", rows, *options.split(), *method, "--threads=1", "--out", model]


def speed(folder, embeddings, targets):
    model = folder / "model"
    ways = {"Two ranks": two_ranks}
    if "--namespaces" in sys.argv:
        ways["Two namespaces"] = across_namespaces
    for embedding in embeddings:
        line = command(folder / "train", TIMED, embedding, model)
        line += ["--valid", folder / "valid.parquet"]
        one = alone(line)
        wanted = auc(model, folder / "test.parquet")
        yield f"`{embedding}`", "One process", f"{wanted:.4f}", "", f"{one.seconds:.1f}", "", "", ""
        for name, start in ways.items():
            together = start(line)
            yield (
                f"`{embedding}`",
                name,
                *targets.at_least(auc(model, folder / "test.parquet"), wanted - 0.002, ".4f"),
                f"{together.seconds:.1f}",
                *targets.at_least(one.seconds / together.seconds, 1.5),
                re.search(r"gave (.+) a step", together.err)[1],
            )


def probed():
    """The command, up to its first fit's validation. It then says how much memory is resident."""
    from leanrec.__main__ import run as run_command
    from leanrec.training.average import Average

    def report(_):
        ctypes.CDLL(None).malloc_trim(0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        print(f"Resident: {pages * mmap.PAGESIZE}", file=sys.stderr)
        time.sleep(2)  # for the other rank's last exchange
        os._exit(0)

    Average.keep = report
    run_command()


def memory(folder, embeddings, targets):
    """The table's memory is what a process's resident memory gains as the rows grow wider."""
    for embedding in embeddings:
        line = command(folder / "ids", WEIGHED, embedding, folder / "model")
        gains = []
        for start in ([sys.executable], TWO_RANKS):
            runs = [run(*start, __file__, *line, f"--dim={dim}") for dim in (NARROW, WIDE)]
            narrow, wide = (max(map(int, re.findall(r"Resident: (\d+)", r.err))) for r in runs)
            gains.append((wide - narrow) / 1e6)
        share = targets.at_most(gains[1] / gains[0], 0.6, ".0%")
        yield f"`{embedding}`", *(f"{gain:.0f}" for gain in gains), *share


def capacity(folder, targets):
    """More IDs than one process admits. No two files have a rare one in common."""
    line = command(folder / "many-ids", CRAMPED, "auto", folder / "model")
    together = two_ranks(line)
    found = re.search(r"Of ([\d,]+) IDs, a rank knows at most ([\d,]+)", together.err)
    peak = targets.at_most(together.peak_bytes / 1e9, 2 * ids_memory.MARGIN)
    yield *found.groups(), *peak, f"{together.cpu_seconds / 2:.0f}"


def main(folder, *words):
    parts = [name for name in ("speed", "memory", "capacity") if name in words]
    parts = parts or ["speed", "memory", "capacity"]
    with ProcessPoolExecutor(1) as writer:  # a child's peak starts from its parent's
        writer.submit(write, folder, "capacity" in parts).result()
    targets = Targets()
    embeddings = [name for name in BUDGETS if name in words] or list(BUDGETS)
    if "speed" in parts:
        headings = ["", "", "Test AUC", "At least", "Seconds", "Speed-up", "At least"]
        headings.append("From each rank, a step")
        table("The whole command", headings, speed(folder, embeddings, targets))
    if "memory" in parts:
        headings = ["", "One process", "A rank", "Share", "At most"]
        title = f"MB for {WIDE - NARROW} more dimensions in training"
        table(title, headings, memory(folder, embeddings, targets))
    if "capacity" in parts:
        headings = ["IDs", "Known to a rank", "Peak GB", "At most", "CPU seconds a rank"]
        table("Two ranks of `--memory 2GB`", headings, capacity(folder, targets))
    targets.exit()


if __name__ == "__main__":
    if sys.argv[1] == "train":
        probed()
    else:
        main(Path(sys.argv[1]), *sys.argv[2:])
