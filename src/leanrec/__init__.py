"""Click and recommendation models that fit a byte budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leanrec.errors import BudgetError, DataError, LeanRecError, ModelFileError, OptionError
from leanrec.host import forking  # noqa: F401 (it must see every fork from now on)
from leanrec.loading import load

__all__ = [
    "BudgetError",
    "DataError",
    "LeanRecError",
    "Model",
    "ModelFileError",
    "OptionError",
    "compare",
    "compress",
    "load",
    "restore",
    "train",
    "update",
]

_HOMES = {
    "Model": "leanrec.model",
    "compare": "leanrec.report.comparison",
    "compress": "leanrec.compression.tables",
    "restore": "leanrec.compression.tables",
    "train": "leanrec.pipeline.api",
    "update": "leanrec.pipeline.api",
}

if TYPE_CHECKING:
    from leanrec import nn as nn
    from leanrec.compression.tables import compress, restore
    from leanrec.model import Model
    from leanrec.pipeline.api import train, update
    from leanrec.report.comparison import compare

    __version__: str
else:
    # Imported on first use, since PyTorch takes seconds. A type checker that saw this function
    # would accept any misspelt name.
    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        if name == "nn":
            return import_module("leanrec.nn")
        if name == "__version__":
            return import_module("importlib.metadata").version("leanrec")
        raise AttributeError(f"module 'leanrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
