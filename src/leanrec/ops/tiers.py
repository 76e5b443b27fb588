"""Looking up rows whose every axis has its own bit width."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.forward import tiers as kernels
from leanrec.ops.tensors import array, empty, use_kernels


class Tiered(NamedTuple):
    """What a look-up reads. `row = centre[group] + decoded codes @ basis[group]`."""

    words: Tensor  # int64: the codes, row after row
    tiers: Tensor  # uint8 [rows], counted within the row's group
    offsets: Tensor  # int64 [blocks]: where a block of one group's rows starts in `words`
    groups: Tensor  # int64 [groups + 1, 3]: a group's first row, first tier and first block
    bits: Tensor  # int64 [tiers, width]
    sizes: Tensor  # int64 [tiers]: bits per row
    steps: Tensor  # float32 [tiers, width]
    basis: Tensor  # float32 [groups, width, width]
    centre: Tensor  # float32 [groups, width]


def decode_torch(packed: Tiered, rows: Tensor) -> Tensor:
    """`decode` in PyTorch alone."""
    group = (rows[:, None] >= packed.groups[1:, 0]).sum(1)
    first_row, first_tier, first_block = packed.groups[group].unbind(1)
    place = rows - first_row
    block = (rows - place % kernels.BLOCK)[:, None] + torch.arange(
        kernels.BLOCK, device=rows.device
    )
    sizes = packed.sizes[first_tier[:, None] + packed.tiers[block.minimum(rows[:, None])]]
    start = packed.offsets[first_block + place // kernels.BLOCK] + (
        sizes * (block < rows[:, None])
    ).sum(1)
    tier = first_tier + packed.tiers[rows]
    bits = packed.bits[tier]
    position = start[:, None] + bits.cumsum(1) - bits
    data = packed.words.view(torch.uint8)
    byte = position // 8
    levels = 2**bits
    codes = (data[byte].long() + 256 * data[byte + 1].long()) // 2 ** (position % 8) % levels
    axes = (codes - (levels - 1).float() * 0.5) * packed.steps[tier]
    return packed.centre[group] + (axes[:, None] @ packed.basis[group]).squeeze(1)


def decode(packed: Tiered, rows: Tensor) -> Tensor:
    """float32 `[len(rows), width]`, read straight from the packed bits."""
    if not use_kernels(rows):
        return decode_torch(packed, rows)
    out = empty(len(rows), packed.centre.shape[1])
    kernels.decode(*(part.numpy() for part in packed), array(rows), out.numpy())
    return out


def decoder(packed: Tiered) -> Callable[[np.ndarray], np.ndarray]:
    """`decode` for a few rows at a time, as arrays."""
    parts = [part.numpy() for part in packed]
    width = packed.centre.shape[1]

    def read(rows: np.ndarray) -> np.ndarray:
        kernels.decode(*parts, rows, out := np.empty((len(rows), width), np.float32), few=True)
        return out

    return read
