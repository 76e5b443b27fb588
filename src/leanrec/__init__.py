"""Click and recommendation models that fit a byte budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leanrec.errors import BudgetError, DataError, LeanRecError, ModelFileError, OptionError

if TYPE_CHECKING:
    from leanrec.model import Model, load, train

__all__ = [
    "BudgetError",
    "DataError",
    "LeanRecError",
    "Model",
    "ModelFileError",
    "OptionError",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `leanrec --help` does not need it.
    if name in __all__:
        return getattr(import_module("leanrec.model"), name)
    if name == "nn":
        return import_module("leanrec.nn")
    if name == "__version__":
        return import_module("importlib.metadata").version("leanrec")
    raise AttributeError(f"module 'leanrec' has no attribute {name!r}")
