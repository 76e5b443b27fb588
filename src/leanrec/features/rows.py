"""Plain Python rows as a model's inputs, without the fixed cost of Arrow.

It takes the usual cells only, and makes their keys with the kernel that files use. It hands any
other rows back, for `Schema.read` to read or to refuse.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from leanrec.errors import DataError
from leanrec.features import epochs, ids
from leanrec.features.cells import cell_number, cell_text
from leanrec.features.examples import Ragged
from leanrec.features.names import plain
from leanrec.features.schema import MAX_LIST_LENGTH, Column, Inputs, Schema
from leanrec.kernels.ids.hashing import CELL_END, ITEM_END, KIND, joined_keys

_CELL = chr(CELL_END)
_ITEM = chr(ITEM_END)
_AS_WRITTEN = frozenset((str, int))
_PADDED = re.compile(f"[{ids.PADDING}](?:[{_CELL}{_ITEM}]|(?<![^{_CELL}{_ITEM}].))", re.DOTALL)
_LIKE_A_DATE = 1900_01_01_00  # from here on, seconds may be a date and an hour


class PlainRows(NamedTuple):
    """Cell `c` of the ID and list columns, row after row, has `keys[ends[c]:ends[c + 1]]`."""

    keys: np.ndarray
    ends: np.ndarray
    numbers: np.ndarray
    """float64: the cells of the other columns, row after row."""
    size: int


def _seconds(value: float, column: Column) -> float:
    """An epoch time in seconds or milliseconds, if it can be nothing else."""
    if math.isnan(value):
        return value
    if not column.compact:
        if epochs.EARLIEST < value < (epochs.LATEST if column.per_second == 1 else _LIKE_A_DATE):
            return value
        if epochs.EARLIEST < value / 1000 < epochs.LATEST:
            return value / 1000
    raise ValueError


def _number_reader(column: Column) -> Callable[[Any], float]:
    number = partial(cell_number, column.may_group_with_points)
    return (lambda cell: _seconds(number(cell), column)) if column.role == "time" else number


def _items(cell: Any) -> str:
    if cell is None:
        return ""
    if type(cell) is not list or len(cell) > MAX_LIST_LENGTH:
        raise ValueError
    text = "".join(
        [(item if type(item) is str else cell_text(item) or "") + _ITEM for item in cell]
    )
    if text.count(_ITEM) != len(cell):
        raise ValueError
    return text


def _is_tidy(joined: str) -> bool:
    """Whether no cell has spaces around it or loose accents."""
    if not unicodedata.is_normalized("NFC", joined):
        return False
    return not any(space in joined for space in ids.PADDING) or not _PADDED.search(joined)


class RowReader:
    """Reads lists of dicts for one schema."""

    def __init__(self, schema: Schema) -> None:
        self.ids = [c for c in schema.columns if c.role in ("categorical", "list")]
        self.numeric = [c for c in schema.columns if c.role in ("numeric", "time")]
        self._readers = [(column.name, _number_reader(column)) for column in self.numeric]
        names = [column.name for column in self.ids]
        self._pick: Callable[[dict[str, Any]], Any] = (
            itemgetter(*names) if len(names) > 1 else lambda row: [row[name] for name in names]
        )
        self._lists = [at for at, column in enumerate(self.ids) if column.role == "list"]
        kinds = [
            (ids.rule(c.holds, c.whole), c.role == "list", c.reads_numbers, c.whole)
            for c in self.ids
        ]
        self._kinds = np.array(kinds, KIND)
        self._optional = dict.fromkeys(schema.joined)
        self._names = set(schema.names)
        self._plain = set(map(plain, schema.joined))
        self._tidied = any(ids.is_tidied(column.holds) for column in self.ids)
        self._respelled = any(column.holds in ("duration", "interval") for column in schema.columns)

    def read(self, rows: Any) -> PlainRows | None:
        """The rows, or None unless they are a list of dicts that have only the usual cells."""
        if self._respelled or type(rows) is not list or set(map(type, rows)) != {dict}:
            return None
        if self._optional:
            if any(plain(str(name)) in self._plain for name in set().union(*rows) - self._names):
                return None  # a side table's column, under another spelling
            rows = [self._optional | row for row in rows]
        try:
            cells = list(chain.from_iterable(map(self._pick, rows)))
            step = len(self.ids)
            for at in self._lists:
                cells[at::step] = map(_items, cells[at::step])
            if not _AS_WRITTEN.issuperset(map(type, cells)):
                cells = [c if type(c) in _AS_WRITTEN else cell_text(c) or "" for c in cells]
            joined = f"%s{_CELL}" * len(cells) % tuple(cells)
            if self._tidied and not _is_tidy(joined):
                return None
            text = joined.encode()
            numbers = [read(row[name]) for row in rows for name, read in self._readers]
        except (KeyError, TypeError, ValueError, OverflowError, DataError):
            return None
        keys, ends = joined_keys(np.frombuffer(text, np.uint8), len(cells), self._kinds)
        return PlainRows(keys, ends, np.array(numbers, float), len(rows)) if len(ends) else None

    def inputs(self, rows: PlainRows) -> Inputs:
        """The same as `Schema.read` gives."""
        step = len(self.ids)
        numbers = rows.numbers.reshape(rows.size, -1).T.copy()
        inputs: Inputs = {
            column.name: own for column, own in zip(self.numeric, numbers, strict=True)
        }
        for at, column in enumerate(self.ids):
            firsts = rows.ends[at:-1:step]
            ends = rows.ends[at + 1 :: step]
            if column.role == "list":
                inputs[column.name] = Ragged.of_slices(rows.keys, firsts, ends)
            else:
                inputs[column.name] = rows.keys[firsts]
        return inputs
