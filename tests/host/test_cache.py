"""The compile cache, in a copy of the package whose kernels can be changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import leanrec

HELPER = "from leanrec.kernels.compiler.jit import inline\n@inline\ndef number(): return {}\n"
KERNEL = """
from leanrec.kernels.helper import number
from leanrec.kernels.compiler.jit import serial
@serial
def answer(): return number()
"""
RUN = (
    "from leanrec.kernels.kernel import answer; print(answer(), len(answer.entry.stats.cache_hits))"
)
# File modes would not stop the root user.
READ_ONLY = """
import os, sys
def refuse(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event == "os.mkdir":
        raise OSError(30, "Read-only file system")
sys.addaudithook(refuse)
"""


@pytest.fixture
def kernels(tmp_path):
    source, skipped = Path(leanrec.__file__).parent, shutil.ignore_patterns("__pycache__")
    kernels = shutil.copytree(source, tmp_path / "leanrec", ignore=skipped) / "kernels"
    (kernels / "helper.py").write_text(HELPER.format(1))
    (kernels / "kernel.py").write_text(KERNEL)
    return kernels


def run(kernels, before="", **variables):
    """The kernel's answer, and whether it came from the cache."""
    root = kernels.parents[1]
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(root), "XDG_CACHE_HOME": str(root / "home"), **variables}
    line = [sys.executable, "-B", "-c", before + RUN]
    answer, hits = subprocess.check_output(line, env=environment, cwd=root).split()
    return int(answer), hits != b"0"


def test_a_change_to_any_file_compiles_again_and_the_old_code_goes(kernels):
    assert run(kernels) == (1, False)
    assert run(kernels) == (1, True)
    (kernels / "helper.py").write_text(HELPER.format(2))
    assert run(kernels) == (2, False)
    assert len(list(kernels.glob("__pycache__/*/kernel.*.nbc"))) == 1


def test_code_that_was_saved_for_other_types_is_not_run(kernels):
    """Two processes that save at once can leave an index that names the wrong file."""
    with (kernels / "kernel.py").open("a") as source:
        source.write("@serial\ndef half(value): return value / 2\n")
    both = "from leanrec.kernels.kernel import half; assert (half(3), half(5.0)) == (1.5, 2.5);"
    run(kernels, both)
    first, second = kernels.glob("__pycache__/*/kernel.half*.nbc")
    codes = first.read_bytes(), second.read_bytes()
    first.write_bytes(codes[1])
    second.write_bytes(codes[0])
    assert run(kernels, both) == (1, True)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_read_only_image_compiles_only_if_it_was_not_warmed(kernels, tmp_path, elsewhere):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} if elsewhere else {}
    assert run(kernels, READ_ONLY, **variables) == (1, False)
    assert run(kernels, **variables) == (1, False)
    assert (tmp_path / "cache").exists() == elsewhere
    assert run(kernels, READ_ONLY, **variables) == (1, True)
