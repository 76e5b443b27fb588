"""Looking up rows whose every axis has its own bit width.

A tier is a choice of bits and scale for each axis, and every row belongs to one. Rows lie end to
end in one stream of bits, so a look-up starts from the recorded offset of the row's block, and adds
the sizes of the rows before it there.

The stream is a trellis code. The values that a code can stand for are shifted by a hash of the bits
before it, so a search over many codes at once comes closer than rounding each one does.
"""

from typing import Any

import numpy as np
from numba import float32, int64, uint32, uint64

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.scratch import take
from leanrec.kernels.compiler.simd import LANES, load, multiply_add, prefetch, splat, store
from leanrec.kernels.ids.bits import read

BLOCK = 16
"""Rows between two recorded bit offsets."""
MEMORY = 16
"""How many of the bits before a code bear on its value. The stream starts with as many zeros."""
PHASES = 2**MEMORY
AXIS_SALT = 40_503
MULTIPLIER = 0x9E3779B1
BEND = 0.875
"""How much farther apart the outer values are, as suits a Gaussian."""
_TOGETHER = 32


@inline
def shift_of(before: int, axis: int) -> int:
    """The phase of code 0, after the `MEMORY` bits `before`."""
    salted = uint32((before ^ axis * AXIS_SALT) & (PHASES - 1))
    return uint32(salted * uint32(MULTIPLIER)) >> uint32(MEMORY)


@inline
def value_of(phase: int) -> float:
    """What a phase stands for, in units of its axis's step. Phases wrap around."""
    even = float32(np.int32(phase & (PHASES - 1))) * float32(2 / PHASES) - float32(1)
    return even / np.sqrt(float32(1) - float32(BEND) * even * even)


@serial
def block_offsets(tiers: np.ndarray, groups: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with the bit at which each block of rows starts. Gives the bits of all rows."""
    position = 0
    for group in range(len(groups) - 1):
        for place in range(groups[group + 1, 0] - groups[group, 0]):
            if place % BLOCK == 0:
                out[groups[group, 2] + place // BLOCK] = position
            position += sizes[groups[group, 1] + tiers[groups[group, 0] + place]]
    return position


@serial
def decode_rows(scratch: Any, table: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the `rows`. `table` is a tuple of the arrays of `TieredRows`."""
    words, tiers, offsets, groups, bits, sizes, steps, basis, centre, trellis = table
    width = out.shape[1]
    unsigned = words.view(np.uint64)
    group = 0
    found = take(scratch, (_TOGETHER, 3), np.int64)
    axes = take(scratch, (_TOGETHER, width), np.float32)
    # Each step is taken for several rows, so that none waits for memory or for the step before.
    for start in range(0, len(rows), _TOGETHER):
        count = min(_TOGETHER, len(rows) - start)
        for at in range(count):
            row = rows[start + at]
            while row >= groups[group + 1, 0]:
                group += 1
            while row < groups[group, 0]:
                group -= 1
            place = uint64(row - groups[group, 0])
            own = sizes[groups[group, 1] :]
            position = offsets[uint64(groups[group, 2]) + place // uint64(BLOCK)]
            before = place % uint64(BLOCK)
            for back in range(uint64(1), uint64(BLOCK)):
                position += own[tiers[uint64(row) - min(back, before)]] * (back <= before)
            prefetch(words, position >> 6)
            found[at, 0] = position
            found[at, 1] = groups[group, 1] + tiers[uint64(row)]
            found[at, 2] = group
        for at in range(count):
            position = found[at, 0]
            tier = uint64(found[at, 1])
            for axis in range(width):
                size = bits[tier, axis] & 15  # at most 8 anyway, but `read` compiles shorter
                window = int64(read(unsigned, position, MEMORY + size))
                code = window >> MEMORY
                if trellis[0]:
                    value = value_of(shift_of(window, axis) + (code << (MEMORY - size)))
                else:
                    value = float32(2 * code + 1 - (1 << size)) * float32(0.5)
                axes[at, axis] = value * steps[tier, axis]
                position += size
        for at in range(count):
            for column in range(0, width, LANES):
                left = width - column
                line = found[at, 2] * width
                row_part = load(centre, line + column, left)
                for axis in range(width):
                    direction = load(basis, (line + axis) * width + column, left)
                    row_part = multiply_add(splat(axes[at, axis]), direction, row_part)
                store(out, (start + at) * width + column, left, row_part)


@threaded
def decode(task: int, tasks: int, table: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """`decode_rows` on all threads."""
    first, last = share(task, tasks, len(rows))
    decode_rows(None, table, rows[first:last], out[first:last])
