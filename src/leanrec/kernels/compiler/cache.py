"""Where compiled kernels are kept between runs.

A kernel holds the code of all that it calls, and Numba only notices a change to the kernel's own
file. So the cache's folder is named after a hash of every file under `kernels`. Numba also passes
over a folder that it cannot write to, while this cache reads one, as in a read-only image.
"""

import functools
import hashlib
import shutil
from pathlib import Path
from typing import Any

from leanrec.kernels.compiler import numba_internals

_PREFIX = "leanrec-kernels-"


def _sources_hash() -> str:
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


_FOLDER = _PREFIX + _sources_hash()


@functools.cache
def remove_outdated(current: Path) -> None:
    """Delete the folders beside this one that other sources filled."""
    for folder in current.parent.glob(f"{_PREFIX}*"):
        if folder != current:
            shutil.rmtree(folder, ignore_errors=True)


def folders(kernel: Any) -> list[Path]:
    """Where a compiled function may be kept, in the order of preference."""
    return [parent / _FOLDER for parent in numba_internals.cache_folders(kernel.py_func)]


def enable(kernel: Any) -> None:
    """Cache a compiled function. Where no folder can be written, each process compiles it."""
    numba_internals.cache_in(kernel, functools.partial(folders, kernel), remove_outdated)
