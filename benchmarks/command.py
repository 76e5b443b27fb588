"""Running the installed command, and printing results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

LEANREC = Path(sys.executable).with_name("leanrec")


class Run(NamedTuple):
    out: str
    err: str
    seconds: float
    peak_bytes: int
    cpu_seconds: float


def run(*arguments):
    """Run any program to its end. A failure stops the benchmark with the program's message."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, arguments)), stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        out.seek(0), err.seek(0)
        if status:
            sys.exit(err.read())
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Run(out.read(), err.read(), seconds, usage.ru_maxrss * 1024, cpu_seconds)


def leanrec(*arguments):
    return run(LEANREC, *arguments)


def train(folder, model, *options):
    """`leanrec train` on a task with fixed splits."""
    rows = folder / "train" if (folder / "train").is_dir() else folder / "train.parquet"
    history = ["--history", "history:item_id"] * (folder.name == "beauty")
    valid = folder / "valid.parquet"
    return leanrec(
        "train", rows, "--label=label", "--valid", valid, "--out", model, *history, *options
    )


def auc(model, rows):
    return json.loads(leanrec("evaluate", model, rows, "--json").out)["auc"]


def table(title, headings, rows):
    """Print a Markdown table, each row as soon as it is known."""
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


class Targets:
    """Remembers whether any figure has missed."""

    def __init__(self):
        self.missed = False

    def at_least(self, value, target, form=".2f"):
        """The figure and its target, as cells."""
        self.missed |= value < target
        return format(value, form), format(target, form) + " (missed)" * bool(value < target)

    def at_most(self, value, target, form=".2f"):
        self.missed |= value > target
        return format(value, form), format(target, form) + " (missed)" * bool(value > target)

    def exit(self):
        sys.exit(int(self.missed))
