"""Packed tables and stored weights, as parts of a PyTorch module."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.host.torch_internals import FixedTypes
from leanrec.kernels.forward.tables.tiers import BLOCK
from leanrec.ops.tables.codebooks import entries_torch
from leanrec.ops.tables.tiers import values_torch
from leanrec.ops.tensors import array, use_kernels
from leanrec.storage.packed import PackedRows
from leanrec.storage.section import Tree
from leanrec.storage.weights import unpack_weights


class Quantized(FixedTypes):
    """int64 row numbers in, float32 `[len(rows), width]` out. Its buffers are the table's."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

    def __init__(self, table: PackedRows) -> None:
        super().__init__()
        self.packed = table
        self.shape = table.shape
        for name, values in table.arrays.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        if use_kernels(rows):
            return torch.from_numpy(self.packed.read(array(rows.long())))
        return getattr(self, f"_{self.packed.kind}_torch")(rows)

    def _uniform_torch(self, rows: Tensor) -> Tensor:
        values = self.values.index_select(0, rows).float()
        return values * self.scale if "scale" in self.packed.arrays else values

    def _sparse_torch(self, rows: Tensor) -> Tensor:
        columns = torch.arange(self.shape[1], device=rows.device)
        kept = (self.mask.index_select(0, rows)[:, columns // 8] >> (columns % 8).byte()) & 1
        places = (kept.cumsum(1) + self.starts[rows, None]) * kept
        return self.values[places].float() * self.scale

    def _coded_torch(self, rows: Tensor) -> Tensor:
        return entries_torch(self.codes.index_select(0, rows), self.codebook, self.groups)

    def _projected_torch(self, rows: Tensor) -> Tensor:
        choices = self.choices[rows, None].long()
        lines = torch.arange(len(self.projections), device=rows.device)
        own = (lines >= self.firsts[choices]) & (lines < self.firsts[choices + 1])
        places = self.starts[rows, None] + lines - self.firsts[choices]
        return (self.values[places * own].float() * own) @ self.projections

    def _tiered_torch(self, rows: Tensor) -> Tensor:
        group = (rows[:, None] >= self.groups[1:, 0]).sum(1)
        first_row, first_tier, first_block = self.groups[group].unbind(1)
        place = rows - first_row
        block = (rows - place % BLOCK)[:, None] + torch.arange(BLOCK, device=rows.device)
        sizes = self.sizes[first_tier[:, None] + self.tiers[block.minimum(rows[:, None])]]
        before = (sizes * (block < rows[:, None])).sum(1)
        start = self.offsets[first_block + place // BLOCK] + before
        tier = first_tier + self.tiers[rows]
        bits = self.bits[tier]
        position = start[:, None] + bits.cumsum(1) - bits
        data = self.words.view(torch.uint8)
        spanned = sum(data[position // 8 + byte].long() * 256**byte for byte in range(4))
        trellis = bool(self.packed.arrays["trellis"][0])
        axes = values_torch(spanned // 2 ** (position % 8), 2**bits, trellis) * self.steps[tier]
        return self.centre[group] + (axes[:, None] @ self.basis[group]).squeeze(1)


def as_array(weight: Tensor) -> np.ndarray:
    """A weight on any device, as float32."""
    return weight.detach().float().cpu().numpy()


def shapes_of(module: nn.Module) -> list[torch.Size]:
    """The shapes of its parameters, in the order in which they are stored."""
    return [weight.shape for weight in module.parameters()]


def load_weights(module: nn.Module, state: Tree) -> None:
    """Give `module`, which may be on the meta device, the weights that `state` holds."""
    names = [name for name, _ in module.named_parameters()]
    for name, values in zip(names, unpack_weights(state, shapes_of(module)), strict=True):
        parent, _, leaf = name.rpartition(".")
        weight = nn.Parameter(torch.from_numpy(values.copy()), requires_grad=False)
        setattr(module.get_submodule(parent), leaf, weight)
