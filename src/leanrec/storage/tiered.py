"""The packed table of the adaptive method: each row has as many bits as it is worth."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from leanrec.host import paging
from leanrec.kernels.forward.tables.tiers import BLOCK, block_offsets, decode
from leanrec.kernels.ids import bits as packing
from leanrec.storage.packed import PackedRows
from leanrec.storage.section import Tree, blank, expect

MAX_BITS = 8
_STEPS_PER_OCTAVE = 6
_STEP_ONE = 170
_STEP_SIZES = np.exp2((np.arange(256) - _STEP_ONE) / _STEPS_PER_OCTAVE).astype(np.float32)


def step_codes(steps: np.ndarray) -> np.ndarray:
    """Step sizes as bytes on a logarithmic scale."""
    exponent = np.log2(np.maximum(steps, 1e-30)) * _STEPS_PER_OCTAVE + _STEP_ONE
    return np.rint(exponent).clip(0, 255).astype(np.uint8)


def step_sizes(codes: np.ndarray) -> np.ndarray:
    """The step sizes that the bytes stand for."""
    return _STEP_SIZES[codes]


def half_range(bits: np.ndarray) -> np.ndarray:
    """The code that stands for zero."""
    return ((2.0**bits - 1) / 2).astype(np.float32)


@dataclass
class Group:
    """The rows of one vocabulary, before rounding: `row = centre + coordinates @ basis`."""

    coordinates: np.ndarray  # float32 [rows, width]
    tiers: np.ndarray  # [rows]
    bits: np.ndarray  # uint8 [tiers, width]
    steps: np.ndarray  # float32 [tiers, width], each a value of `step_sizes`
    frame: np.ndarray | None  # [1 + axes in use, width]: centre, then basis; None is the identity


def _stored(groups: list[Group]) -> Tree:
    width = groups[0].bits.shape[1]
    bits = np.concatenate([group.bits for group in groups])
    frames = [np.empty((0, width)) if group.frame is None else group.frame for group in groups]
    size = sum(int(group.bits.sum(1, dtype=np.int64)[group.tiers].sum()) for group in groups)
    return {
        "groups": [
            [len(group.tiers) for group in groups],
            [len(group.bits) for group in groups],
            [len(frame) for frame in frames],
        ],
        "tiers": np.concatenate([group.tiers for group in groups]).astype(np.uint8),
        "bits": bits,
        "steps": step_codes(np.concatenate([group.steps for group in groups]))[bits > 0],
        "frames": np.concatenate(frames).astype(np.float16),
        "codes": blank("u1", (size + 7) // 8),
    }


class TieredRows(PackedRows, kind="tiered"):
    """Groups of rows, each with its own axes. A row's tier gives each axis a bit width and step."""

    def __init__(
        self,
        groups: list[list[int]],
        tiers: np.ndarray,
        bits: np.ndarray,
        steps: np.ndarray,
        frames: np.ndarray,
        codes: np.ndarray,
    ) -> None:
        rows, kinds, lines = np.array(groups, np.int64)
        width = expect(bits, "u1", sum(groups[1]), -1).shape[1]
        self.shape = len(expect(tiers, "u1", sum(groups[0]))), width
        expect(frames, "f2", sum(groups[2]), width)
        if min(rows.min(), kinds.min()) < 1 or lines.min() < 0 or bits.max() > MAX_BITS:
            raise ValueError("inconsistent tiers")
        blocks = -(-rows // BLOCK)
        firsts = np.cumsum(np.c_[rows, kinds, blocks], 0)
        firsts = np.r_[np.zeros((1, 3), np.int64), firsts]
        if (np.maximum.reduceat(tiers, firsts[:-1, 0]) >= kinds).any():
            raise ValueError("a row in a tier that does not exist")
        sizes = bits.sum(1, dtype=np.int64)
        offsets = np.empty(firsts[-1, 2], np.int64)
        expect(codes, "u1", (block_offsets(tiers, firsts, sizes, offsets) + 7) // 8)

        all_steps = np.zeros(bits.shape, np.float32)
        all_steps[bits > 0] = step_sizes(expect(steps, "u1", int(np.count_nonzero(bits))))
        basis = np.tile(np.eye(width, dtype=np.float32), (len(rows), 1, 1))
        centre = np.zeros((len(rows), width), np.float32)
        for group, frame in enumerate(np.split(frames, np.cumsum(lines)[:-1])):
            if len(frame):
                centre[group] = frame[0]
                basis[group, : len(frame) - 1] = frame[1:]
        self.arrays = {
            "words": packing.as_words(codes).view(np.int64),  # the codes, row after row
            "tiers": tiers,  # each row's, counted within its group
            "offsets": offsets,  # where a block of a group's rows starts in `words`
            "groups": firsts,  # each group's first row, first tier and first block
            "bits": bits.astype(np.int64),  # [tiers, width]
            "sizes": sizes,  # the bits in a row of each tier
            "steps": all_steps,  # [tiers, width]
            "basis": basis,  # [groups, width, width]
            "centre": centre,  # [groups, width]
        }
        self._small = {"groups": groups, "tiers": tiers, "bits": bits, "steps": steps}
        self._frames = frames
        self._code_bytes = len(codes)

    @staticmethod
    def size_template(groups: list[Group]) -> Tree:
        """A state as large as these groups' can be, whatever their coordinates and frames."""
        return _stored(groups)

    @classmethod
    def pack(cls, groups: list[Group]) -> Self:
        """Round the groups' coordinates."""
        packed = []
        last = np.zeros((2, 1), np.uint8)  # a byte that is not yet full, and its bits
        for group in groups:
            for block in paging.blocks(group.coordinates):
                tiers = group.tiers[block]
                bits = group.bits[tiers]
                half = half_range(group.bits)[tiers]
                scaled = np.rint(group.coordinates[block] / group.steps[tiers] + half)
                widths = np.append(last[1], bits[bits > 0])
                data = packing.pack(np.append(last[0], scaled.clip(0, 2 * half)[bits > 0]), widths)
                whole, over = divmod(int(widths.sum(dtype=np.int64)), 8)
                packed.append(data[:whole])
                last[:, 0] = data[whole] if over else 0, over
        packed.append(last[0, last[1] > 0])
        return cls(**{**_stored(groups), "codes": np.concatenate(packed)})

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode(tuple(self.arrays.values()), rows, out, few=alone)
        return out

    def state(self) -> Tree:
        codes = self.arrays["words"].view(np.uint8)[: self._code_bytes]
        return {**self._small, "frames": self._frames, "codes": codes}

    def row_bits(self) -> np.ndarray:
        first_rows, first_tiers, _ = self.arrays["groups"].T
        tiers = np.repeat(first_tiers[:-1], np.diff(first_rows)) + self.arrays["tiers"]
        return self.arrays["sizes"][tiers]
