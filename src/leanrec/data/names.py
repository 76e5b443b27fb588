"""Matching the column names that a user gives with those that the data has."""

import re
from collections.abc import Sequence

from leanrec.errors import DataError, choices


def plain(name: str) -> str:
    """The name without its letter case and spacing."""
    return re.sub(r"[\s_]+", "", name).casefold()


def locate(name: str, columns: Sequence[str], where: str) -> int:
    """The position of the column called `name`, exactly or but for letter case and spacing."""
    found = [at for at, column in enumerate(columns) if column == name]
    found = found or [at for at, column in enumerate(columns) if plain(column) == plain(name)]
    if not found:
        raise DataError(f"There is no column {name!r} in {where}. {choices(name, columns)}")
    if len(found) > 1:
        raise DataError(f"{len(found)} columns of {where} are called {name!r}. Rename them.")
    return found[0]
