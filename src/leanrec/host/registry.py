"""The names under which model files know classes. No class can take over another's name."""

import sys
from typing import TypeVar

from leanrec.errors import OptionError

_Class = TypeVar("_Class", bound=type)


def is_ours(cls: type) -> bool:
    """Whether leanrec defines the class."""
    return cls.__module__.partition(".")[0] == "leanrec"


def _source(cls: type) -> str | None:
    """The file of the class's module. A notebook or a main script has none that counts."""
    if cls.__module__ in ("__main__", "__mp_main__"):
        return None
    return getattr(sys.modules.get(cls.__module__), "__file__", None)


def _redefines(new: type, old: type) -> bool:
    """Whether a cell was run again, a module was reloaded, or a class moved out of a notebook."""
    if is_ours(new) or is_ours(old):
        return new.__module__ == old.__module__
    return len({_source(new), _source(old)} - {None}) < 2


def register(registry: dict[str, _Class], name: str, cls: _Class, noun: str) -> None:
    """Add `cls` as `name`. `noun` says what the registry holds, for the refusal."""
    if (holder := registry.get(name)) and not _redefines(cls, holder):
        raise OptionError(
            f"The {noun} {name!r} is already defined in {holder.__module__}, and model files know "
            f"it by that name. Give the one in {cls.__module__} another name."
        )
    registry[name] = cls
