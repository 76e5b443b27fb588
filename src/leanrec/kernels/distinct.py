"""A batch's distinct IDs, so that each is looked up and updated once."""

from itertools import pairwise

import numpy as np
import torch
from numba import int64, prange, uint64
from torch import Tensor

from leanrec.kernels.jit import threaded
from leanrec.kernels.tensors import array, use_kernels

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@threaded
def _distinct(
    tasks: int,
    ids: np.ndarray,
    bounds: np.ndarray,
    empty: int,
    values: np.ndarray,
    starts: np.ndarray,
    inverse: np.ndarray,
) -> None:
    segments = len(bounds) - 1
    longest = 0
    for segment in range(segments):
        longest = max(longest, bounds[segment + 1] - bounds[segment])
    bits = 4
    while 1 << bits < 4 * longest:
        bits += 1
    found = np.empty(len(ids) + segments, ids.dtype)
    for task in prange(tasks):
        held = np.empty(1 << bits, ids.dtype)
        held.fill(empty)
        numbers, used = np.empty(1 << bits, np.int32), np.empty(longest + 1, np.uint32)
        shift, mask = uint64(64 - bits), uint64((1 << bits) - 1)
        for segment in range(int64(task), segments, tasks):
            mine, count = found[bounds[segment] + segment :], uint64(0)
            for at in range(uint64(bounds[segment]), uint64(bounds[segment + 1])):
                key = ids[at]
                slot = (uint64(key) * _GOLDEN) >> shift
                while (held[slot] != key) & (held[slot] != empty):
                    slot = (slot + uint64(1)) & mask
                # Whether an ID is new is a coin toss, so no branch depends on it.
                new = uint64(held[slot] == empty)
                number = count * new + uint64(numbers[slot]) * (uint64(1) - new)
                held[slot], numbers[slot], inverse[at] = key, number, number
                mine[count], used[count] = key, slot
                count += new
            for number in range(count):
                held[used[number]] = empty
            starts[segment + 1] = count
    starts[0] = 0
    for segment in range(segments):
        starts[segment + 1] += starts[segment]
    for task in prange(tasks):
        for segment in range(int64(task), segments, tasks):
            first, source = np.int32(starts[segment]), found[bounds[segment] + segment :]
            target = values[first : starts[segment + 1]]
            for number in range(len(target)):
                target[number] = source[number]
            part = inverse[bounds[segment] : bounds[segment + 1]]
            for place in range(len(part)):
                part[place] += first


def distinct_plain(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """`distinct` in PyTorch alone."""
    parts = [ids[start:stop].unique(return_inverse=True) for start, stop in pairwise(bounds)]
    starts = np.cumsum([0, *(len(values) for values, _ in parts)])
    inverse = torch.cat([part[1] + start for part, start in zip(parts, starts, strict=False)])
    return torch.cat([values for values, _ in parts]).long(), starts, inverse.int()


def distinct(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """The distinct values within each segment `ids[bounds[s]:bounds[s + 1]]`.

    Returns the int64 values, segment after segment; where each segment's values start; and the
    int32 `inverse` for which `values[inverse] == ids`. No ID may be its type's least value.
    """
    if not use_kernels(ids):
        return distinct_plain(ids, bounds)
    values, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
    starts = np.empty(len(bounds), np.int64)
    _distinct(array(ids), bounds, torch.iinfo(ids.dtype).min, values, starts, inverse)
    return torch.from_numpy(values[: starts[-1]]), starts, torch.from_numpy(inverse)
