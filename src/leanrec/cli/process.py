"""What the command does to its own process, and a library may not do to its host's."""

import ctypes
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_MMAP_MAX = -4
_ARENA_MAX = -8


class _ImportBlocker:
    """Numba and Arrow import SciPy and pandas if they can, and the command needs neither.

    The import fails and not the search, because PyTorch's compiler must be able to look for them.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in ("scipy", "pandas") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)

    exec_module = create_module


def _keep_freed_memory() -> None:
    """Have glibc keep freed arrays for the next ones. A fresh page costs more than a used one."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_MMAP_MAX, 0)
        mallopt(_ARENA_MAX, 1)


@contextmanager
def tuned() -> Iterator[None]:
    """Around the whole life of the command. Nothing is undone afterwards."""
    gc.set_threshold(200_000)  # imports make many objects and little garbage
    sys.meta_path.insert(0, _ImportBlocker())
    if sys.argv[1:2] in (["train"], ["update"], ["compare"]):  # scoring gains nothing
        _keep_freed_memory()
    try:
        yield
    finally:
        gc.freeze()  # spares the collections at exit


def reconfigure_stdout(**settings: Any) -> None:
    """Change how text is encoded on stdout, unless a caller has put another stream there."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(**settings)
