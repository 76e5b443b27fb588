"""A side table as a model keeps it: for each key, what its stored columns read as."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.features.schema import MAX_LIST_LENGTH, Column, Inputs, Join, Schema
from leanrec.kernels.ids.fingerprints import fold_cells, fold_lists
from leanrec.kernels.ids.hashing import MISSING
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.section import Tree, expect


def _planes(values: np.ndarray) -> np.ndarray:
    """`[bytes, values]`, in which the unused high bytes are runs that deflate to nothing."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(-1, values.itemsize).T)


def _of_planes(planes: np.ndarray, kind: str) -> np.ndarray:
    if len(expect(planes, "u1", -1, -1)) not in ((1, 2, 4) if kind == "u" else (8,)):
        raise ValueError("a side table of an unknown type")
    return np.ascontiguousarray(planes.T).view(f"<{kind}{len(planes)}").ravel()


def _narrow(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


class SideColumn(NamedTuple):
    """Row `r` of the index has `values[codes[r]]`. Values are as `Column.read` gives them."""

    codes: np.ndarray
    values: np.ndarray | Ragged

    @classmethod
    def of(cls, column: Column, values: np.ndarray | Ragged, continuous: bool) -> Self:
        """Values that the model cannot tell apart become one."""
        if isinstance(values, Ragged):
            prints = np.zeros(len(values.offsets) - 1, np.int64)
            fold_lists(prints, values.items, np.arange(len(values.items)), values.offsets)
        elif column.role == "categorical" or continuous:
            prints = values
        else:
            prints = np.zeros(len(values), np.int64)
            for keys in column.buckets(values):
                fold_cells(prints, keys, np.arange(len(keys)))
        _, firsts, codes = np.unique(prints, return_index=True, return_inverse=True)
        return cls(_narrow(codes), values.take(firsts))

    def filled(self, own: np.ndarray | Ragged, rows: np.ndarray) -> np.ndarray | Ragged:
        """A batch's `own` values, with those of the index's `rows` where it has none."""
        codes = self.codes[rows].astype(np.int64)
        if isinstance(own, Ragged):
            assert isinstance(self.values, Ragged)
            places = np.where(np.diff(own.offsets) > 0, np.arange(len(rows)), len(rows) + codes)
            return Ragged.join([own, self.values]).take(places)
        lacking = np.isnan(own) if own.dtype.kind == "f" else own == MISSING
        return np.where(lacking, self.values.take(codes), own)

    def state(self) -> Tree:
        """The stored form."""
        codes = {"codes": _planes(self.codes)}
        if isinstance(values := self.values, Ragged):
            lengths = _narrow(np.diff(values.offsets))
            return codes | {"values": _planes(values.items), "lengths": _planes(lengths)}
        return codes | {"values": _planes(values)}

    @classmethod
    def from_state(cls, state: Tree, column: Column, rows: int) -> Self:
        """Raises ValueError if the state is inconsistent."""
        codes = _of_planes(state["codes"], "u")
        items = _of_planes(state["values"], "f" if column.role in ("numeric", "time") else "i")
        lengths = (
            _of_planes(state["lengths"], "u") if column.role == "list" else np.ones(len(items))
        )
        if (
            len(codes) != rows
            or codes.max() >= len(lengths)
            or lengths.sum() != len(items)
            or lengths.max() > MAX_LIST_LENGTH
        ):
            raise ValueError("a side table whose parts do not match")
        return cls(codes, Ragged.of(items, lengths) if column.role == "list" else items)


@dataclass(frozen=True)
class SideTable:
    """An unknown key reads the index's unseen row, in which every column is missing."""

    key: str
    index: KeyIndex
    columns: dict[str, SideColumn]

    def state(self) -> Tree:
        """The stored form."""
        columns = [column.state() for column in self.columns.values()]
        return {"keys": self.index.state(), "columns": columns}

    @classmethod
    def from_state(cls, state: Tree, join: Join, schema: Schema) -> Self:
        """Raises ValueError if the state is inconsistent."""
        index = KeyIndex.from_state(state["keys"])
        if len(index.starts) != 2:
            raise ValueError("a side table with several sets of keys")
        columns = {
            name: SideColumn.from_state(own, schema.by_name[name], index.rows)
            for name, own in zip(join.columns, state["columns"], strict=True)
        }
        return cls(join.key, index, columns)


def joined(tables: Sequence[SideTable], inputs: Inputs) -> Inputs:
    """The inputs, with each side column filled in by its key where a row has no value for it."""
    for table in tables:
        rows = table.index.find_in(0, inputs[table.key])
        inputs = inputs | {
            name: one.filled(inputs[name], rows) for name, one in table.columns.items()
        }
    return inputs
