"""Rows whose every axis has its own bit width: looking them up, and measuring their rounding.

A code `c` of `b` bits stands for `(c - (2^b - 1) / 2) * step`. A tier is a choice of bits and step
for each axis, and every row belongs to one. Rows lie end to end in one stream of bits, so a look-up
starts from the recorded offset of the row's block, and adds the sizes of the rows before it there.
"""

from typing import Any

import numpy as np
from numba import float32, int64, uint64

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.scratch import take
from leanrec.kernels.compiler.simd import LANES, load, multiply_add, prefetch, splat, store
from leanrec.kernels.ids.bits import read

BLOCK = 16
"""Rows between two recorded bit offsets."""
_TOGETHER = 32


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
    words, tiers, offsets, groups, bits, sizes, steps, basis, centre = table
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
                code = float32(2 * int64(read(unsigned, position, size)) + 1 - (1 << size))
                axes[at, axis] = code * float32(0.5) * steps[tier, axis]
                position += size
        for at in range(count):
            for column in range(0, width, LANES):
                left = width - column
                line = found[at, 2] * width
                value = load(centre, line + column, left)
                for axis in range(width):
                    direction = load(basis, (line + axis) * width + column, left)
                    value = multiply_add(splat(axes[at, axis]), direction, value)
                store(out, (start + at) * width + column, left, value)


@threaded
def decode(task: int, tasks: int, table: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """`decode_rows` on all threads."""
    first, last = share(task, tasks, len(rows))
    decode_rows(None, table, rows[first:last], out[first:last])


@inline
def _error(value: float, half: float, step: float) -> float:
    code = min(max(np.rint(value / step + half), float32(0)), half + half)
    return (value - (code - half) * step) ** 2


@serial
def axis_errors(
    values: np.ndarray, weights: np.ndarray, halves: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Weighted squared rounding error of `values[axis]` under each of `steps[axis, choice]`.

    `halves[choice]` is `(2^bits - 1) / 2`.
    """
    out = np.empty(steps.shape, np.float64)
    sums = np.empty(min(len(weights), 128), np.float32)
    for axis in range(len(values)):
        for choice in range(len(halves)):
            half = halves[choice]
            step = steps[axis, choice]
            sums[:] = 0  # side by side, so that the loop vectorises without reordering a sum
            for start in range(0, len(weights), len(sums)):
                line = values[axis, start:]
                stakes = weights[start:]
                for row in range(min(len(sums), len(stakes))):
                    sums[row] += stakes[row] * _error(line[row], half, step)
            out[axis, choice] = sums.sum()
    return out


@serial
def row_errors(values: np.ndarray, halves: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`[tiers, rows]`: the squared error of each row of `values[axis, row]` in each tier."""
    out = np.zeros((len(steps), values.shape[1]), np.float32)
    for tier in range(len(steps)):
        summed = out[tier]
        for axis in range(len(values)):
            line = values[axis]
            half = halves[tier, axis]
            step = steps[tier, axis]
            for row in range(len(summed)):
                summed[row] += _error(line[row], half, step)
    return out
