"""The packed table of the pruning methods: a bit for each weight, and the weights that are kept."""

from typing import Self

import numpy as np

from leanrec.kernels.forward.tables.sparse import decode, row_starts
from leanrec.storage.packed import Bits, PackedRows, UniformRows
from leanrec.storage.section import Tree, blank, expect


def _state(kept: np.ndarray, dense: Tree, values: np.ndarray) -> Tree:
    mask = np.packbits(kept, 1, "little")
    return {**dense, "width": kept.shape[1], "mask": mask, "values": values}


class SparseRows(PackedRows, kind="sparse"):
    """`mask` has a row's bits in whole bytes. `values` has the kept weights, row after row."""

    def __init__(
        self, width: int, mask: np.ndarray, values: np.ndarray, scale: np.ndarray | None = None
    ) -> None:
        self.shape = len(expect(mask, "u1", -1, (width + 7) // 8)), width
        starts = np.empty(len(mask), np.int32)
        kept = row_starts(mask, starts)
        coded = values.dtype.kind != "f"
        self._dtype = expect(values, "i1" if coded else values.dtype.str, kept).dtype
        self.arrays = {
            "mask": mask,
            "starts": starts,
            # A zero in front serves every pruned weight. Kernels have no float16.
            "values": np.insert(values if coded else values.astype(np.float32), 0, 0),
            "scale": expect(scale, "f4", width) if coded else np.ones(width, np.float32),
        }

    @staticmethod
    def size_template(kept: np.ndarray, bits: Bits) -> Tree:
        """A state of the right size for the mask `kept`, whatever the weights will be."""
        dense = UniformRows.size_template(len(kept), kept.shape[1], bits)
        return _state(kept, dense, blank(dense["values"].dtype.str, int(kept.sum())))

    @classmethod
    def pack(cls, table: np.ndarray, kept: np.ndarray, bits: Bits) -> Self:
        """The weights of `table` where `kept` is true, rounded to `bits`."""
        dense = UniformRows.pack(table * kept, bits).state()
        return cls(**_state(kept, dense, dense["values"][kept]))

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode(tuple(self.arrays.values()), rows, out, few=alone)
        return out

    def state(self) -> Tree:
        values = self.arrays["values"][1:].astype(self._dtype, copy=False)
        scale = {} if self._dtype.kind == "f" else {"scale": self.arrays["scale"]}
        return {"values": values, **scale, "width": self.shape[1], "mask": self.arrays["mask"]}

    def row_bits(self) -> np.ndarray:
        kept = np.bitwise_count(self.arrays["mask"]).sum(1, dtype=np.int64)
        return kept * 8 * self._dtype.itemsize + self.shape[1] // 2
