"""Columns that are not among a file's cells: Hive's folder names, and a range index of pandas."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from leanrec.features.names import plain
from leanrec.stores import (
    Location,
)

_NULL = "__HIVE_DEFAULT_PARTITION__"


def _of_path(path: Location) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in path.parent.parts)
    return {
        unquote(name): "" if value == _NULL else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def partitions(paths: Sequence[Location], wanted: Sequence[str]) -> list[dict[str, str]]:
    """For each file, the values that folders such as `city=Paris` give it.

    A folder that all the files share may be no partition, and counts only if it is `wanted`.
    """
    found = [_of_path(path) for path in paths]
    asked = set(map(plain, wanted))
    kept = {
        name
        for name in {name for own in found for name in own}
        if plain(name) in asked or len({own.get(name) for own in found}) > 1
    }
    return [{name: value for name, value in own.items() if name in kept} for own in found]


def range_index(schema: pa.Schema) -> dict[str, range]:
    """A named index of evenly spaced integers, of which pandas saves only the ends."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index.get("name") is not None
    }
