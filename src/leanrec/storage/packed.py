"""Tables in their stored form. They are looked up as they are and never expanded."""

from typing import ClassVar, Literal, Self

import numpy as np

from leanrec.host import paging
from leanrec.host.registry import register
from leanrec.kernels.forward.tables.uniform import decode_rows
from leanrec.storage.section import Tree, blank, expect

Bits = Literal[8, 16, 32]
_DTYPES = {8: "i1", 16: "f2", 32: "f4"}


class PackedRows:
    """A read-only table. `arrays` are all that a look-up reads, on any device."""

    kinds: ClassVar[dict[str, type["PackedRows"]]] = {}
    kind: ClassVar[str]
    shape: tuple[int, int]
    arrays: dict[str, np.ndarray]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        register(PackedRows.kinds, kind, cls, "kind of table")

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        """float32 `[len(rows), width]` for int64 rows. `alone` keeps to the calling thread."""
        raise NotImplementedError

    def state(self) -> Tree:
        """The stored form, as the keyword arguments of the constructor."""
        raise NotImplementedError

    def row_bits(self) -> np.ndarray:
        """How many bits each row's values take."""
        raise NotImplementedError


class UniformRows(PackedRows, kind="uniform"):
    """Every weight as float32, as float16, or as int8 times its column's scale."""

    def __init__(self, values: np.ndarray, scale: np.ndarray | None = None) -> None:
        rows, width = self.shape = values.shape
        self.arrays = {"values": values}
        if values.dtype.kind != "f" or scale is not None:
            expect(values, "i1", rows, width)
            self.arrays["scale"] = expect(scale, "f4", width)

    @classmethod
    def pack(cls, values: np.ndarray, bits: Bits) -> Self:
        """Round a float32 table to `bits`."""
        packed = paging.empty(values.shape, _DTYPES[bits])
        if bits != 8:
            most = np.finfo(_DTYPES[bits]).max
            for block in paging.blocks(values, packed):
                packed[block] = values[block].clip(-most, most)
            return cls(packed)
        largest = [np.abs(values[block]).max(0, initial=1e-20) for block in paging.blocks(values)]
        scale = np.max(largest, 0) / np.float32(127)
        for block in paging.blocks(values, packed):
            packed[block] = np.rint(values[block] / scale)
        return cls(packed, scale)

    @staticmethod
    def size_template(rows: int, width: int, bits: Bits) -> Tree:
        """A state of the right size, for counting bytes before there are weights."""
        scale = {"scale": blank("f4", width)} if bits == 8 else {}
        return {"values": blank(_DTYPES[bits], rows, width), **scale}

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        values = self.arrays["values"]
        if "scale" not in self.arrays:
            return values.take(rows, 0).astype(np.float32, copy=False)
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode_rows(values.take(rows, 0).ravel(), self.arrays["scale"], np.arange(len(rows)), out)
        return out

    def state(self) -> Tree:
        return dict(self.arrays)

    def row_bits(self) -> np.ndarray:
        return np.full(self.shape[0], 8 * self.arrays["values"].itemsize * self.shape[1])
