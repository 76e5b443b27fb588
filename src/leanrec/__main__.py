"""The command as a process of its own, which can start faster than a library may."""

import gc
import sys
from importlib.machinery import ModuleSpec


class _Unused:
    """Numba and Arrow import SciPy and pandas if they can, which takes a second for nothing.

    The import fails and not the search, because PyTorch's compiler must be able to look for them.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in ("scipy", "pandas") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)

    exec_module = create_module


def run() -> None:
    """The entry point of `leanrec` and `python -m leanrec`."""
    # Imports make many objects and little garbage.
    gc.set_threshold(200_000)
    sys.meta_path.insert(0, _Unused())
    from leanrec.cli import main, process

    if sys.argv[1:2] != ["serve"]:
        process.keep_freed_memory()
    try:
        main()
    finally:
        gc.freeze()  # spares a last collection over all of PyTorch


if __name__ == "__main__":
    run()
