"""Two ranks under torchrun beside one process, on ml1m, with one thread each.

    python benchmarks/ranks.py DATA [--namespaces]

With --namespaces, which needs root and iproute2, the ranks are also run as two nodes in network
namespaces that a veth pair joins.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from command import LEANREC, Targets, auc, run, table

OPTIONS = "--label label --model deepfm --dim 16 --hidden 256,128 --l2 4e-5 --epochs 6 --threads 1"
TORCHRUN = LEANREC.with_name("torchrun")
SPACES = ("leanrec0", "leanrec1")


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


def measure(folder, model, targets):
    line = [
        "train",
        folder / "train.parquet",
        "--valid",
        folder / "valid.parquet",
        *OPTIONS.split(),
        "--out",
        model,
    ]
    alone, wanted = run(LEANREC, *line), auc(model, folder / "test.parquet")
    yield "One process", f"{wanted:.4f}", "", f"{alone.seconds:.0f}", "", ""
    ways = {
        "Two ranks": lambda: run(
            TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "leanrec", *line
        )
    }
    if "--namespaces" in sys.argv:
        ways["Two namespaces"] = lambda: across_namespaces(line)
    for name, start in ways.items():
        together = start()
        found = targets.at_least(auc(model, folder / "test.parquet"), wanted - 0.002, ".4f")
        sent = re.search(r"gave (.+) a step", together.err)[1]
        yield (
            name,
            *found,
            f"{together.seconds:.0f}",
            f"{alone.seconds / together.seconds:.2f}",
            sent,
        )


if __name__ == "__main__":
    targets, headings = (
        Targets(),
        ["", "Test AUC", "Target", "Seconds", "Speed-up", "From each rank, a step"],
    )
    with tempfile.TemporaryDirectory() as scratch:
        table(
            "The whole command",
            headings,
            measure(Path(sys.argv[1], "ml1m"), Path(scratch, "model"), targets),
        )
    targets.exit()
