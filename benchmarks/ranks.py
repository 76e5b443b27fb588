"""Two ranks under torchrun beside one process, with one thread each, on generated logs.

    python benchmarks/ranks.py FOLDER [speed] [memory] [table] [auto] [--namespaces]

The logs are written to FOLDER, unless they are there already. With --namespaces, which needs root
and iproute2, the ranks are also timed as two nodes in network namespaces that a veth pair joins.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import ids_memory
import pyarrow as pa
import pyarrow.parquet as pq
from command import LEANREC, Targets, auc, run, table

from leanrec.dataset.synthetic import click_log

TORCHRUN = LEANREC.with_name("torchrun")
SPACES = ("leanrec0", "leanrec1")
CLICKS = {"train/0": 750_000, "train/1": 750_000, "valid": 50_000, "test": 200_000}
TIMED = "--label click --model deepfm --dim 16 --hidden 400,400,400 --l2 4e-5 --epochs 1"
WEIGHED = "--label label --model fm --l2 2e-5 --epochs 1 --memory 12GB"
NARROW, WIDE = 16, 80
ID_FILES = 2
BUDGETS = {"table": [], "auto": ["--budget=20MB"]}


def write(folder):
    (folder / "train").mkdir(parents=True, exist_ok=True)
    for seed, (name, rows) in enumerate(CLICKS.items()):
        if not (path := folder / f"{name}.parquet").exists():
            pq.write_table(pa.Table.from_batches(part for part, _ in click_log(rows, seed)), path)
    ids_memory.write(folder / "ids", ID_FILES)


def alone(line):
    return run(LEANREC, *line)


def two_ranks(line):
    """Its peak is that of the rank with the higher one."""
    return run(TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "leanrec", *line)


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


def memory(folder, embeddings, targets):
    """The table's memory is what the command's peak gains as its rows grow wider."""
    for embedding in embeddings:
        line = command(folder / "ids", WEIGHED, embedding, folder / "model")
        peaks = [
            [start([*line, f"--dim={dim}"]).peak_bytes / 1e6 for dim in (NARROW, WIDE)]
            for start in (alone, two_ranks)
        ]
        whole, own = (wide - narrow for narrow, wide in peaks)
        cells = (f"{narrow:,.0f}, {wide:,.0f}" for narrow, wide in peaks)
        yield f"`{embedding}`", *cells, *targets.at_most(own / whole, 0.6, ".0%")


def main(folder, *words):
    with ProcessPoolExecutor(1) as writer:  # a child's peak starts from its parent's
        writer.submit(write, folder).result()
    targets = Targets()
    embeddings = [name for name in BUDGETS if name in words] or list(BUDGETS)
    if "speed" in words or "memory" not in words:
        headings = ["", "", "Test AUC", "At least", "Seconds", "Speed-up", "At least"]
        headings.append("From each rank, a step")
        table("The whole command", headings, speed(folder, embeddings, targets))
    if "memory" in words or "speed" not in words:
        headings = ["", "One process", "A rank", "A rank's share of the gain", "At most"]
        title = f"Peak MB of the whole command, at {NARROW} and at {WIDE} dimensions"
        table(title, headings, memory(folder, embeddings, targets))
    targets.exit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
