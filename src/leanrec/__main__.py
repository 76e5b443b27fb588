"""The command as a process of its own, which can start faster than a library may."""

import gc
import sys


class _Unused:
    """Numba and Arrow import SciPy and pandas if they can, which takes a second for nothing."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in ("scipy", "pandas"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def run() -> None:
    """The entry point of `leanrec` and `python -m leanrec`."""
    # Imports make many objects and little garbage.
    gc.set_threshold(200_000)
    # The others can import PyTorch's compiler, which fails if it may not look for pandas.
    if sys.argv[1:2] in (["predict"], ["evaluate"], ["recommend"], ["inspect"]):
        sys.meta_path.insert(0, _Unused())
    from leanrec.cli import main

    try:
        main()
    finally:
        gc.freeze()  # spares a last collection over all of PyTorch


if __name__ == "__main__":
    run()
