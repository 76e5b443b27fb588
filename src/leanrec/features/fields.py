"""From the keys of a row's columns to the keys of its fields."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from leanrec.features.counters import Counters
from leanrec.kernels.ids.hashing import crossed

if TYPE_CHECKING:
    from leanrec.features.schema import Schema


def combined_keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    """The key of each row's combination of values, for a cross or a counter."""
    return reduce(crossed, map(np.ascontiguousarray, columns))


def field_keys(
    schema: "Schema", keys_of: Callable[[str, int], Any], counters: Counters | None
) -> list[Any]:
    """The keys of each field, where `keys_of(column, part)` gives an array or lists of keys."""
    fields = [
        keys_of(field.columns[0], field.part)
        if len(field.columns) == 1
        else combined_keys([keys_of(name, field.part) for name in field.columns])
        for field in schema.fields
    ]
    for counter, field in enumerate(range(-len(schema.counters), 0)):
        assert counters
        fields[field] = counters.of(counter, fields[field]).astype(np.int64)
    return fields
