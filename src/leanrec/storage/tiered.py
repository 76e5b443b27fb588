"""The packed table of the adaptive method: each row has as many bits as it is worth."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from leanrec.host import paging
from leanrec.kernels.forward.tables import trellis
from leanrec.kernels.forward.tables.tiers import BLOCK, MEMORY, block_offsets, decode
from leanrec.kernels.ids import bits as packing
from leanrec.storage.packed import PackedRows
from leanrec.storage.section import Tree, blank, expect

MAX_BITS = 8
_STEPS_PER_OCTAVE = 6
_STEP_ONE = 170
_STEP_SIZES = np.exp2((np.arange(256) - _STEP_ONE) / _STEPS_PER_OCTAVE).astype(np.float32)
_STEP_SIZES[0] = 0  # of an axis that is not in use
_LEAD = MEMORY // 8  # bytes of zeros before the first code
_SEARCH_STEPS = 30_000_000  # values times paths, as far as the least paths allow
_LEAST_PATHS = 8
_ROWS_AT_ONCE = 2**16  # the same with paging as without, since the search starts again there


def step_codes(steps: np.ndarray) -> np.ndarray:
    """Step sizes as bytes on a logarithmic scale."""
    exponent = np.log2(np.maximum(steps, 1e-30)) * _STEPS_PER_OCTAVE + _STEP_ONE
    return np.rint(exponent).clip(0, 255).astype(np.uint8)


def frame_codes(frame: np.ndarray) -> np.ndarray:
    """Each line as int8: a power of two, and then its numbers in units of that."""
    powers = np.ceil(np.log2(np.abs(frame).max(1, initial=1e-30) / 127)).clip(-24, 8)[:, None]
    return np.hstack([powers, np.rint(frame / 2**powers).clip(-127, 127)]).astype(np.int8)


def frame_of(codes: np.ndarray) -> np.ndarray:
    """The lines that the codes stand for, which float16 holds exactly."""
    return (codes[:, 1:] * 2.0 ** codes[:, :1].clip(-24, 8)).astype(np.float16)


def step_sizes(codes: np.ndarray) -> np.ndarray:
    """The step sizes that the bytes stand for."""
    return _STEP_SIZES[codes]


@dataclass
class Group:
    """The rows of one vocabulary, before rounding: `row = centre + coordinates @ basis`."""

    coordinates: np.ndarray  # float32 [rows, width]
    tiers: np.ndarray  # [rows]
    bits: np.ndarray  # uint8 [tiers, width]
    steps: np.ndarray  # float32 [tiers, width], of `step_sizes`; an axis with bits has one above 0
    frame: np.ndarray | None  # [1 + axes in use, width]: centre, then basis; None is the identity
    weights: np.ndarray  # [rows]: what a squared error costs in each row,
    stakes: np.ndarray  # [width]: times this for each axis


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
        "steps": step_codes(np.concatenate([group.steps for group in groups])),
        "frames": frame_codes(np.concatenate(frames)),
        "codes": blank("u1", (size + 7) // 8),
    }


class TieredRows(PackedRows, kind="tiered"):
    """Groups of rows, each with its own axes. A row's tier gives each axis a bit width and step.

    Before format version 3, a code stood for a point of an even grid. Such a table's `steps` are
    flat, with none for an axis without bits, and its `frames` are float16.
    """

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

        is_trellis = np.ndim(steps) == 2
        if is_trellis:
            self.step_codes = expect(steps, "u1", *bits.shape)
            self.frames = frame_of(expect(frames, "i1", sum(groups[2]), 1 + width))
        else:
            self.step_codes = np.zeros_like(bits)
            self.step_codes[bits > 0] = expect(steps, "u1", int(np.count_nonzero(bits)))
            self.frames = expect(frames, "f2", sum(groups[2]), width)
        basis = np.tile(np.eye(width, dtype=np.float32), (len(rows), 1, 1))
        centre = np.zeros((len(rows), width), np.float32)
        for group, frame in enumerate(np.split(self.frames, np.cumsum(lines)[:-1])):
            if len(frame):
                centre[group] = frame[0]
                basis[group, : len(frame) - 1] = frame[1:]
        self.arrays = {
            "words": packing.as_words(np.pad(codes, (_LEAD, 0))).view(np.int64),  # row after row
            "tiers": tiers,  # each row's, counted within its group
            "offsets": offsets,  # where a block of a group's rows starts in `words`
            "groups": firsts,  # each group's first row, first tier and first block
            "bits": bits.astype(np.int64),  # [tiers, width]
            "sizes": sizes,  # the bits in a row of each tier
            "steps": step_sizes(self.step_codes),  # [tiers, width]
            "basis": basis,  # [groups, width, width]
            "centre": centre,  # [groups, width]
            "trellis": np.array([is_trellis], np.uint8),
        }
        self._small = {"groups": groups, "tiers": tiers, "bits": bits, "steps": steps}
        self._frames = frames
        self._code_bytes = len(codes)

    @staticmethod
    def size_template(groups: list[Group]) -> Tree:
        """A state as large as these groups' can be, whatever their coordinates."""
        return _stored(groups)

    @classmethod
    def pack(cls, groups: list[Group]) -> Self:
        """Search for the codes that come closest to the groups' coordinates."""
        state = _stored(groups)
        values = sum(np.count_nonzero(group.steps, 1)[group.tiers].sum() for group in groups)
        paths = int(np.clip(_SEARCH_STEPS // max(values, 1), _LEAST_PATHS, trellis.MOST_PATHS))
        words = np.zeros((_LEAD + len(state["codes"])) // 8 + 2, np.uint64)
        position = 0
        for group in groups:
            design = group.bits, group.steps.astype(np.float32), group.stakes.astype(np.float32)
            for start in range(0, len(group.tiers), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                rows = (
                    np.ascontiguousarray(group.coordinates[block], np.float32),
                    group.weights[block].astype(np.float32),
                    group.tiers[block].astype(np.uint8),
                )
                position = trellis.encode(*rows, *design, paths, words, position)
                paging.release_one(group.coordinates)
        state["codes"] = words.view(np.uint8)[_LEAD:][: len(state["codes"])]
        return cls(**state)

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode(tuple(self.arrays.values()), rows, out, few=alone)
        return out

    def state(self) -> Tree:
        codes = self.arrays["words"].view(np.uint8)[_LEAD:][: self._code_bytes]
        return {**self._small, "frames": self._frames, "codes": codes}

    def row_bits(self) -> np.ndarray:
        first_rows, first_tiers, _ = self.arrays["groups"].T
        tiers = np.repeat(first_tiers[:-1], np.diff(first_rows)) + self.arrays["tiers"]
        return self.arrays["sizes"][tiers]
