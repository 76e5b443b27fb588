"""Tables in their stored form. They are looked up as they are and never expanded."""

from collections.abc import Callable
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from leanrec.host.registry import register
from leanrec.host.torch_internals import FixedTypes
from leanrec.storage.section import Tree, blank, expect

Bits = Literal[8, 16, 32]
_DTYPES = {8: "i1", 16: "f2", 32: "f4"}


class PackedRows(FixedTypes):
    """A read-only table: int64 row numbers in, float32 `[len(rows), width]` out."""

    kinds: ClassVar[dict[str, type["PackedRows"]]] = {}
    kind: ClassVar[str]
    shape: tuple[int, int]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        register(PackedRows.kinds, kind, cls, "kind of table")

    def state(self) -> Tree:
        """The stored form, as the keyword arguments of the constructor."""
        raise NotImplementedError

    def row_bits(self) -> np.ndarray:
        """How many bits each row's values take."""
        raise NotImplementedError

    def reader(self) -> Callable[[np.ndarray], np.ndarray]:
        """The look-up for a few rows at a time, as arrays."""
        return lambda rows: self(torch.from_numpy(rows)).numpy()


class UniformRows(PackedRows, kind="uniform"):
    """Every weight as float32, as float16, or as int8 times its column's scale."""

    values: Tensor
    scale: Tensor | None

    def __init__(self, values: np.ndarray, scale: np.ndarray | None = None) -> None:
        super().__init__()
        rows, width = self.shape = values.shape
        if values.dtype.kind != "f":
            expect(values, "i1", rows, width)
            expect(scale, "f4", width)
        self.register_buffer("values", torch.from_numpy(values))
        self.register_buffer("scale", None if scale is None else torch.from_numpy(scale))

    @classmethod
    def pack(cls, table: Tensor, bits: Bits) -> Self:
        """Round a float table to `bits`."""
        values = table.detach().float().cpu().numpy()
        if bits != 8:
            most = np.finfo(_DTYPES[bits]).max
            return cls(values.clip(-most, most).astype(_DTYPES[bits], order="C"))
        scale = np.abs(values).max(0, initial=1e-20) / np.float32(127)
        return cls(np.rint(values / scale).astype(np.int8, order="C"), scale)

    @staticmethod
    def size_template(rows: int, width: int, bits: Bits) -> Tree:
        """A state of the right size, for counting bytes before there are weights."""
        scale = {"scale": blank("f4", width)} if bits == 8 else {}
        return {"values": blank(_DTYPES[bits], rows, width), **scale}

    def forward(self, rows: Tensor) -> Tensor:
        values = self.values.index_select(0, rows).float()
        return values if self.scale is None else values * self.scale

    def reader(self) -> Callable[[np.ndarray], np.ndarray]:
        values = self.values.numpy()
        scale = self.state().get("scale", np.float32(1))
        return lambda rows: values.take(rows, 0) * scale

    def state(self) -> Tree:
        return {name: buffer.cpu().numpy() for name, buffer in self.named_buffers()}

    def row_bits(self) -> np.ndarray:
        return np.full(self.shape[0], 8 * self.values.element_size() * self.shape[1])
