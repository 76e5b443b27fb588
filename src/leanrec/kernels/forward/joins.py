"""Filling in a few plain rows from the side tables: `features.side_tables` for `plain_rows`."""

from typing import Any, NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import take
from leanrec.kernels.ids.find import IndexTables, row_of
from leanrec.kernels.ids.hashing import MISSING

JOINED = np.dtype([(name, np.int64) for name in ("table", "key", "codes", "values", "is_list")])
"""A column's side table or -1, the place of that table's key among the columns of IDs, and what
to add to a row of the index to find its code, and to the code to find its value."""


class JoinPlan(NamedTuple):
    """`ids` and `numbers` describe each column of that kind. An ID's value is a list of `items`."""

    ids: np.ndarray
    numbers: np.ndarray
    codes: np.ndarray
    offsets: np.ndarray
    items: np.ndarray
    floats: np.ndarray
    most_items: int
    """That one row can gain."""


@inline
def _value(
    plan: JoinPlan, index: IndexTables, column: np.void, keys: np.ndarray, cells: np.ndarray
) -> int:
    row = row_of(index, column["table"], keys[cells[column["key"]]])
    return column["values"] + np.int64(plan.codes[column["codes"] + row])


@serial
def join_cells(
    scratch: Any,
    keys: np.ndarray,
    ends: np.ndarray,
    numbers: np.ndarray,
    size: int,
    plan: JoinPlan,
    index: IndexTables,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' `keys`, `ends` and `numbers`, with a stored value wherever they have none."""
    new_keys = take(scratch, len(keys) + size * plan.most_items, np.int64)
    new_ends = take(scratch, len(ends), np.int64)
    new_numbers = take(scratch, len(numbers), np.float64)
    new_ends[0] = 0
    done = 0
    for example in range(size):
        cells = ends[example * len(plan.ids) :]
        for at, column in enumerate(plan.ids):
            own = keys[cells[at] : cells[at + 1]]
            if column["table"] >= 0 and (len(own) == 0 if column["is_list"] else own[0] == MISSING):
                value = _value(plan, index, column, keys, cells)
                own = plan.items[plan.offsets[value] : plan.offsets[value + 1]]
            for key in own:
                new_keys[done] = key
                done += 1
            new_ends[example * len(plan.ids) + at + 1] = done
        for at, column in enumerate(plan.numbers):
            place = example * len(plan.numbers) + at
            new_numbers[place] = numbers[place]
            if column["table"] >= 0 and np.isnan(numbers[place]):
                new_numbers[place] = plan.floats[_value(plan, index, column, keys, cells)]
    return new_keys[:done], new_ends, new_numbers
