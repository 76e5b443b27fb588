"""A batch's distinct IDs, so that each is looked up and updated once.

Nothing is sorted. IDs that lie close together are marked in a table as long as their range, those
further apart in a bitmap, and the rest in a hash table. Each thread numbers whole segments, one
for each vocabulary, and a second phase joins those into one numbering.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import inline, phased, serial
from leanrec.kernels.compiler.simd import claim, ones
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.ids.hashing import GOLDEN

_MARKS, _WORDS = 2, 4  # the longest table of marks, and of 64 bits each, for each ID


@serial
def _by_marks(ids: np.ndarray, low: int, span: int, found: np.ndarray, inverse: np.ndarray) -> int:
    numbers = np.zeros(span, np.uint32)
    count = uint64(0)
    for at in range(len(ids)):
        numbers[uint64(ids[at] - low)] = 1
    for place in range(span):
        present = uint64(numbers[place])
        numbers[place] = count
        found[count] = low + place
        count += present
    for at in range(len(ids)):
        inverse[at] = numbers[uint64(ids[at] - low)]
    return int64(count)


@serial
def _by_bits(ids: np.ndarray, low: int, span: int, found: np.ndarray, inverse: np.ndarray) -> int:
    one = uint64(1)
    words = np.zeros(span // 64 + 1, np.uint64)
    count = uint64(0)
    before = np.empty(len(words), np.uint32)
    for at in range(len(ids)):
        place = uint64(ids[at] - low)
        words[place >> uint64(6)] |= one << (place & uint64(63))
    for word in range(len(words)):
        before[word] = count
        count += ones(words[word])
    for at in range(len(ids)):
        place = uint64(ids[at] - low)
        home = place >> uint64(6)
        number = before[home] + ones(words[home] & ((one << (place & uint64(63))) - one))
        inverse[at] = number
        found[number] = ids[at]
    return int64(count)


@serial
def _by_hash(ids: np.ndarray, empty: int, found: np.ndarray, inverse: np.ndarray) -> int:
    bits = 4
    while 1 << bits < 4 * len(ids):
        bits += 1
    held = np.full(1 << bits, empty, ids.dtype)
    numbers = np.empty(1 << bits, np.uint32)
    shift = uint64(64 - bits)
    mask = uint64((1 << bits) - 1)
    count = uint64(0)
    for at in range(len(ids)):
        key = ids[at]
        slot = (uint64(key) * GOLDEN) >> shift
        while (held[slot] != key) & (held[slot] != empty):
            slot = (slot + uint64(1)) & mask
        # Whether an ID is new is a coin toss, so no branch depends on it.
        new = uint64(held[slot] == empty)
        number = count * new + uint64(numbers[slot]) * (uint64(1) - new)
        held[slot] = key
        numbers[slot] = number
        inverse[at] = number
        found[count] = key
        count += new
    return int64(count)


@serial
def number_distinct(ids: np.ndarray, empty: int, found: np.ndarray, inverse: np.ndarray) -> int:
    """The count of distinct IDs. Those that lie close together, as rows do, need no hashing."""
    if not len(ids):
        return 0
    low = high = ids[0]
    for at in range(len(ids)):
        low = min(low, ids[at])
        high = max(high, ids[at])
    reach = uint64(int64(high)) - uint64(int64(low))
    if reach < uint64(_MARKS * len(ids)):
        return _by_marks(ids, low, int64(reach) + 1, found, inverse)
    if reach < uint64(64 * _WORDS * len(ids)):
        return _by_bits(ids, low, int64(reach) + 1, found, inverse)
    return _by_hash(ids, empty, found, inverse)


@inline
def _first_place(task: int, tasks: int, bounds: np.ndarray) -> int:
    """Where a thread's part of `found` starts. It packs it, so that few pages are touched."""
    first = 0
    for segment in range(len(bounds) - 1):
        if segment % tasks < task:
            first += bounds[segment + 1] - bounds[segment]
    return first


@serial
def _number(
    task: int,
    tasks: int,
    ids: np.ndarray,
    bounds: np.ndarray,
    empty: int,
    found: np.ndarray,
    counts: np.ndarray,
    inverse: np.ndarray,
) -> None:
    at = _first_place(task, tasks, bounds)
    for segment in range(task, len(counts), tasks):
        own = slice(bounds[segment], bounds[segment + 1])
        for line in range(own.start, own.stop, 16):  # another core may have read the last ones
            claim(inverse, line)
        counts[segment] = number_distinct(ids[own], empty, found[at:], inverse[own])
        at += counts[segment]


@serial
def _join(
    task: int,
    tasks: int,
    bounds: np.ndarray,
    found: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    inverse: np.ndarray,
) -> None:
    at = _first_place(task, tasks, bounds)
    for segment in range(task, len(bounds) - 1, tasks):
        first = np.int32(starts[segment])
        source = found[at:]
        target = values[first : starts[segment + 1]]
        at += len(target)
        for number in range(len(target)):
            target[number] = source[number]
        part = inverse[bounds[segment] : bounds[segment + 1]]
        for place in range(len(part)):
            part[place] += first


@phased
def _distinct(
    tasks: int,
    ids: np.ndarray,
    bounds: np.ndarray,
    empty: int,
    found: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    inverse: np.ndarray,
) -> None:
    fork(_number, tasks, (ids, bounds, empty, found, starts[1:], inverse))
    starts[0] = 0
    for segment in range(len(bounds) - 1):
        starts[segment + 1] += starts[segment]
    fork(_join, tasks, (bounds, found, values, starts, inverse))


def distinct_arrays(
    ids: np.ndarray, bounds: np.ndarray, workspace: Workspace
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values of each segment, where each segment's start, and each ID's place."""
    values = workspace("values", ids.shape, np.int64)
    inverse = workspace("inverse", ids.shape, np.int32)
    starts = np.empty(len(bounds), np.int64)
    found = workspace("found", ids.shape, ids.dtype.type)
    _distinct(ids, bounds, -(1 << 8 * ids.itemsize - 1), found, values, starts, inverse)
    return values[: starts[-1]], starts, inverse
