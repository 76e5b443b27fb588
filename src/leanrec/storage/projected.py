"""The packed table of `darts`: rows of several sizes, each with its projection to one width."""

from typing import Self

import numpy as np

from leanrec.kernels.forward.tables.projected import decode
from leanrec.storage.packed import Bits, PackedRows, UniformRows
from leanrec.storage.section import Tree, blank, expect
from leanrec.storage.weights import SCALE_UNIT


def _projection_type(bits: Bits) -> str:
    return "f4" if bits == 32 else "f2"


class ProjectedRows(PackedRows, kind="projected"):
    """A row is its `sizes[choices[row]]` values, times as many lines of `projections`.

    `values` has the rows end to end, and `projections` has the lines of each size in turn.
    """

    def __init__(
        self, sizes: list[int], choices: np.ndarray, values: np.ndarray, projections: np.ndarray
    ) -> None:
        lengths = expect(np.array(sizes, np.int64), "i8", -1)
        if lengths.min() < 1 or expect(choices, "u1", -1).max() >= len(sizes):
            raise ValueError("a row of a size that does not exist")
        ends = np.cumsum(lengths[choices])
        coded = values.dtype.kind != "f"
        self._dtype = expect(values, "i1" if coded else values.dtype.str, int(ends[-1])).dtype
        self._projections = expect(projections, projections.dtype.str, sum(sizes), -1)
        self._sizes = sizes
        self.shape = len(choices), projections.shape[1]
        self.arrays = {
            "choices": choices,
            "starts": np.r_[0, ends[:-1]].astype(np.int32),  # of each row in `values`
            "values": values if coded else values.astype(np.float32),  # kernels have no float16
            "firsts": np.r_[0, lengths.cumsum()],  # each size's first line
            "projections": projections.astype(np.float32) / (SCALE_UNIT if coded else 1),
        }

    @staticmethod
    def size_template(sizes: list[int], choices: np.ndarray, width: int, bits: Bits) -> Tree:
        """A state of the right size for these `choices`, whatever the weights will be."""
        count = int(np.array(sizes)[choices].sum())
        return {
            "sizes": sizes,
            "choices": choices.astype(np.uint8),
            "values": UniformRows.size_template(count, 1, bits)["values"][:, 0],
            "projections": blank(_projection_type(bits), sum(sizes), width),
        }

    @classmethod
    def pack(
        cls,
        sizes: list[int],
        choices: np.ndarray,
        table: np.ndarray,
        projections: np.ndarray,
        bits: Bits,
    ) -> Self:
        """Of `table`, which has every size side by side, each row's own, rounded to `bits`."""
        own = np.repeat(np.arange(len(sizes)), sizes) == choices[:, None]
        dense = UniformRows.pack(table * own, bits).state()
        if "scale" in dense:
            projections = projections * (dense["scale"] * SCALE_UNIT)[:, None]
        rounded = projections.astype(_projection_type(bits), order="C")
        return cls(sizes, choices.astype(np.uint8), dense["values"][own], rounded)

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode(*self.arrays.values(), rows, out, few=alone)
        return out

    def state(self) -> Tree:
        return {
            "sizes": self._sizes,
            "choices": self.arrays["choices"],
            "values": self.arrays["values"].astype(self._dtype, copy=False),
            "projections": self._projections,
        }

    def row_bits(self) -> np.ndarray:
        return np.array(self._sizes)[self.arrays["choices"]] * 8 * self._dtype.itemsize + 2
