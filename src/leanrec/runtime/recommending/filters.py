"""Which items a recommendation may hold, by the columns of `--items`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from leanrec.errors import OptionError, choices
from leanrec.features.catalogue import Catalogue, tag_keys
from leanrec.features.cells import in_column
from leanrec.features.names import plain
from leanrec.io import frames

Where = Mapping[str, Any] | str | Iterable[str]
"""Columns and their values, as a dict or as `COLUMN=VALUE`."""


def _conditions(where: Where) -> dict[str, list[Any]]:
    if isinstance(where, Mapping):
        return {str(name): frames.as_list(values) for name, values in where.items()}
    found: dict[str, list[Any]] = {}
    for text in frames.as_list(where):
        name, equals, value = str(text).partition("=")
        if not equals:
            raise OptionError(f"--where {text}: write it as COLUMN=VALUE.")
        found.setdefault(name.strip(), []).append(value.strip())
    return found


def _having(catalogue: Catalogue, name: str, values: list[Any]) -> np.ndarray:
    """A mask of the items that have any of the values in this column."""
    usable = {one.column.name: None for one in catalogue.attributes if not one.column.edges}
    if not usable or catalogue.tags is None:
        raise OptionError("This model holds no column to filter by. Train it with --items.")
    if plain(name) not in map(plain, usable):
        raise OptionError(f"The model cannot filter by {name!r}. {choices(name, usable)}")
    chosen = []
    for column, keys in catalogue.attributes:
        wanted = np.empty(0, np.int64)
        if plain(column.name) == plain(name) and not column.edges:
            with in_column(column.name):
                wanted = tag_keys(column, frames.values(values))
        chosen.append(np.isin(np.array(keys, np.int64), wanted))
    tags = catalogue.tags
    return np.diff(tags.where(np.concatenate(chosen)[tags.items]).offsets) > 0


def matching(catalogue: Catalogue, where: Where) -> np.ndarray:
    """A mask of the items that have, in each column, one of its values."""
    allowed = np.ones(len(catalogue.ids), bool)
    for name, values in _conditions(where).items():
        allowed &= _having(catalogue, name, values)
    return allowed
