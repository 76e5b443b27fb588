"""Finding the codes that `tiers` reads, and foreseeing their errors.

The search keeps the best few paths through the codes so far, as in the M-algorithm. A path's cost
is its weighted squared error, so a heavy row takes what its lighter neighbours can spare.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64, uint64

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.forward.tables.tiers import BEND, MEMORY, PHASES, shift_of, value_of
from leanrec.kernels.ids.bits import read, write

REACH = (1 - BEND) ** -0.5
"""The largest value, in steps."""
MOST_PATHS = 256
_RUN = 8192  # values after which the best path is settled
_HALVINGS = 40


class Paths(NamedTuple):
    """Each path's cost, its last `MEMORY` bits, and its last move: 256 * parent + code."""

    costs: np.ndarray
    bits: np.ndarray
    moves: np.ndarray


@inline
def _extend(
    paths: Paths, count: int, wanted: float, stake: float, size: int, axis: int, out: Paths
) -> int:
    """Each path with the code below `wanted`, and with the one above. Gives how many that makes."""
    even = wanted / np.sqrt(float32(1) + float32(BEND) * wanted * wanted)
    phase = int32(min(max((even + float32(1)) * float32(PHASES / 2), 0), PHASES - 1))
    spare = int32(MEMORY - size)
    sides = 2 if size else 1
    for side in range(sides):
        first = uint64(side * count)
        for path in range(uint64(count)):
            before = paths.bits[path]
            shift = int32(shift_of(before, axis))
            code = int32((int32(phase - shift) >> spare) + side & (1 << size) - 1)
            error = value_of(shift + (code << spare)) - wanted
            out.costs[first + path] = paths.costs[path] + stake * error * error
            out.bits[first + path] = int32(before | code << MEMORY) >> int32(size)
            out.moves[first + path] = 256 * int32(path) + code
    return sides * count


@inline
def _prune(found: Paths, count: int, most: int, paths: Paths, moves: np.ndarray) -> int:
    """Keep nearly `most` of the cheapest, with costs above the least. Gives how many."""
    order = found.costs.view(np.int32)  # as the costs, which are not negative
    least = int32(2**31 - 1)
    bar = int32(0)
    for path in range(uint64(count)):
        least = min(least, order[path])
        bar = max(bar, order[path])
    low = least
    high = bar
    for _ in range(_HALVINGS * (count > most)):
        bar = int32(low + (high - low) // 2)
        within = int32(0)
        for path in range(uint64(count)):
            within = int32(within + (order[path] <= bar))
        if bar == low or most - most // 8 <= within <= most:
            break
        low, high = (bar, high) if within < most else (low, bar)
    floor = np.int32(least).view(np.float32)
    kept = uint64(0)
    for path in range(uint64(count)):
        paths.costs[kept] = found.costs[path] - floor
        paths.bits[kept] = found.bits[path]
        moves[kept] = found.moves[path]
        kept += uint64((order[path] <= bar) & (kept < most))
    return int64(kept)


@serial
def _paths(count: int) -> Paths:
    return Paths(np.zeros(count, np.float32), np.zeros(count, np.int32), np.zeros(count, np.int32))


@serial
def encode(
    values: np.ndarray,
    weights: np.ndarray,
    tiers: np.ndarray,
    bits: np.ndarray,
    steps: np.ndarray,
    stakes: np.ndarray,
    most: int,
    words: np.ndarray,
    position: int,
) -> int:
    """Write the rows' codes after bit `position + MEMORY`, and give the next `position`.

    An error costs its square, times the row's `weights` and the axis's `stakes`. At `most` so many
    paths are kept.
    """
    width = values.shape[1]
    together = max(_RUN // width, 1)
    paths = _paths(most + 1)
    found = _paths(2 * most)
    moves = np.empty((min(together, len(values)) * width, most + 1), np.uint16)
    sizes = np.empty(len(moves), np.int64)
    for start in range(0, len(values), together):
        paths.costs[0] = 0
        paths.bits[0] = read(words, position, MEMORY)
        count = 1
        done = 0
        for row in range(start, min(start + together, len(values))):
            for axis in range(width):
                step = steps[tiers[row], axis]
                if step > 0:
                    size = int64(bits[tiers[row], axis])
                    sizes[done] = size
                    stake = weights[row] * stakes[axis] * step * step
                    wanted = values[row, axis] / step
                    count = _extend(paths, count, wanted, stake, size, axis, found)
                    count = _prune(found, count, most, paths, moves[done])
                    position += size
                    done += 1
        path = int64(np.argmin(paths.costs[:count]))
        end = position + MEMORY
        for at in range(done - 1, -1, -1):
            end -= sizes[at]
            path, code = divmod(int64(moves[at, path]), 256)
            write(words, end, uint64(code))
    return position


@inline
def _overshoot(value: float, reach: float) -> float:
    return max(abs(value) - reach, float32(0)) ** 2


@serial
def overshoots(values: np.ndarray, weights: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """The weighted squares of how far `values[axis]` pass each of `reaches[axis, choice]`."""
    out = np.empty(reaches.shape, np.float64)
    sums = np.empty(min(len(weights), 128), np.float32)
    for axis in range(len(values)):
        for choice in range(reaches.shape[1]):
            reach = reaches[axis, choice]
            sums[:] = 0  # side by side, so that the loop vectorises without reordering a sum
            for start in range(0, len(weights), len(sums)):
                line = values[axis, start:]
                stakes = weights[start:]
                for row in range(min(len(sums), len(stakes))):
                    sums[row] += stakes[row] * _overshoot(line[row], reach)
            out[axis, choice] = sums.sum()
    return out


@serial
def row_errors(values: np.ndarray, shares: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """`[tiers, rows]`: that `shares[tier, axis]` of each square, and its overshoot, by row."""
    out = np.zeros((len(shares), values.shape[1]), np.float32)
    for tier in range(len(shares)):
        summed = out[tier]
        for axis in range(len(values)):
            line = values[axis]
            share = shares[tier, axis]
            reach = reaches[tier, axis]
            for row in range(len(summed)):
                square = line[row] * line[row]
                summed[row] += min(share * square + _overshoot(line[row], reach), square)
    return out
