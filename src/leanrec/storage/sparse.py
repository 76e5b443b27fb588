"""The packed table of the pruning methods: a bit for each weight, and the weights that are kept."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from leanrec.storage.packed import Bits, PackedRows, UniformRows
from leanrec.storage.section import Tree, blank, expect


class SparseRows(PackedRows, kind="sparse"):
    """`mask` has a row's bits in whole bytes. `values` has the kept weights, row after row."""

    mask: Tensor
    values: Tensor
    starts: Tensor
    scale: Tensor | None

    def __init__(
        self, width: int, mask: np.ndarray, values: np.ndarray, scale: np.ndarray | None = None
    ) -> None:
        super().__init__()
        self.shape = len(expect(mask, "u1", -1, (width + 7) // 8)), width
        ends = np.cumsum(np.bitwise_count(mask).sum(1, dtype=np.int64))
        expect(values, values.dtype.str if values.dtype.kind == "f" else "i1", int(ends[-1]))
        if values.dtype.kind != "f":
            expect(scale, "f4", width)
        self.register_buffer("mask", torch.from_numpy(mask))
        # A zero in front serves every weight that was pruned.
        self.register_buffer("values", torch.from_numpy(np.insert(values, 0, 0)))
        self.register_buffer("starts", torch.from_numpy(np.r_[0, ends[:-1]].astype(np.int32)))
        self.register_buffer("scale", None if scale is None else torch.from_numpy(scale))

    @staticmethod
    def _around(kept: np.ndarray, dense: Tree, values: np.ndarray) -> Tree:
        return {
            **dense,
            "width": kept.shape[1],
            "mask": np.packbits(kept, 1, "little"),
            "values": values,
        }

    @classmethod
    def size_template(cls, kept: np.ndarray, bits: Bits) -> Tree:
        """A state of the right size for the mask `kept`, whatever the weights will be."""
        dense = UniformRows.size_template(*kept.shape, bits)  # type: ignore[call-arg]
        return cls._around(kept, dense, blank(dense["values"].dtype.str, int(kept.sum())))

    @classmethod
    def pack(cls, table: Tensor, kept: Tensor, bits: Bits) -> Self:
        """The weights of `table` where `kept` is true, rounded to `bits`."""
        dense = UniformRows.pack(table * kept, bits).state()
        mask = kept.cpu().numpy()
        return cls(**cls._around(mask, dense, dense["values"][mask]))

    def forward(self, rows: Tensor) -> Tensor:
        columns = torch.arange(self.shape[1], device=rows.device)
        kept = (self.mask.index_select(0, rows)[:, columns // 8] >> (columns % 8).byte()) & 1
        places = (kept.cumsum(1) + self.starts[rows, None]) * kept
        values = self.values[places].float()
        return values if self.scale is None else values * self.scale

    def state(self) -> Tree:
        scale = {} if self.scale is None else {"scale": self.scale.cpu().numpy()}
        values = self.values.cpu().numpy()[1:]
        mask = self.mask.cpu().numpy()
        return {"values": values, **scale, "width": self.shape[1], "mask": mask}

    def row_bits(self) -> np.ndarray:
        kept = np.bitwise_count(self.mask.cpu().numpy()).sum(1, dtype=np.int64)
        return kept * 8 * self.values.element_size() + self.shape[1] // 2
