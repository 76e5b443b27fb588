"""Picking a batch's examples out of a data set.

The shuffled order is computed place by place, and never stored. The picked rows lie all over
memory, so the time goes in cache misses, and each kernel fetches rows well before it copies them.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import in_parallel, serial, share, threaded
from leanrec.kernels.compiler.simd import claim, prefetch
from leanrec.kernels.ids.hashing import mix

_BLOCK = 16  # rows that are copied together
_AHEAD = 32  # rows
_ROWS = 10_000  # that a thread takes at a time


@serial
def shuffled(count: int, keys: np.ndarray, first: int, last: int) -> np.ndarray:
    """Places `first` to `last` of the order of `range(count)` that the uint64 `keys` pick.

    Each key drives a round of a Feistel network. Numbers past `count` go through it again.
    """
    half = uint64(1)
    while uint64(1) << (half + half) < uint64(count):
        half += uint64(1)
    mask = (uint64(1) << half) - uint64(1)
    waiting = last - first
    out = np.empty(waiting, np.int64)
    places = np.arange(waiting)
    numbers = np.arange(first, last).astype(np.uint64)
    while waiting:
        for key in keys:
            for at in range(waiting):
                low = numbers[at] & mask
                numbers[at] = low << half | ((numbers[at] >> half) ^ (mix(low + key) & mask))
        done = waiting
        waiting = 0
        for at in range(done):
            # Every number is written, with no branch. Only one that is too large stays waiting.
            number = numbers[at]
            place = places[at]
            out[place] = numbers[waiting] = number
            places[waiting] = place
            waiting += number >= uint64(count)
    return out


@threaded
def take_columns(
    task: int,
    tasks: int,
    ids: np.ndarray,
    labels: np.ndarray,
    picks: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    picked: np.ndarray,
) -> None:
    """Write column `c` of the rows `picks[bounds[b]:bounds[b + 1]]` from `out[starts[b, c]]` on.

    Their labels go to `picked`. A column goes to the thread that will read it next: fetching each
    row twice costs less than passing the columns from one core to another.
    """
    columns = ids.shape[1]
    count = len(picks)
    flat = ids.reshape(-1)
    line = 64 // ids.itemsize
    labelled = task == columns % tasks
    for batch in range(len(starts)):
        for block in range(bounds[batch], bounds[batch + 1], _BLOCK):
            stop = min(block + _BLOCK, bounds[batch + 1])
            for ahead in range(uint64(block + _AHEAD), uint64(min(stop + _AHEAD, count))):
                for column in range(task, columns + line - 1, max(line, tasks)):
                    prefetch(ids, picks[ahead] * columns + min(column, columns - 1))
                if labelled:
                    prefetch(labels, picks[ahead] * labels.shape[1])
            for column in range(task, columns, tasks):
                to = uint64(starts[batch, column] - bounds[batch])
                claim(out, to + uint64(block + _AHEAD))
                for at in range(uint64(block), uint64(stop)):
                    out[to + at] = flat[uint64(picks[at] * columns + column)]
            if labelled:
                for label in range(uint64(labels.shape[1])):
                    for at in range(uint64(block), uint64(stop)):
                        picked[at, label] = labels[uint64(picks[at]), label]


@serial
def take_lists(
    items: np.ndarray, offsets: np.ndarray, picks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The picked lists' items, one list after another, and their offsets."""
    firsts = np.empty(len(picks), np.int64)
    ends = np.zeros(len(picks) + 1, np.int64)
    for at in range(len(picks)):
        prefetch(offsets, picks[min(at + _AHEAD, len(picks) - 1)])
        firsts[at] = offsets[picks[at]]
        ends[at + 1] = ends[at] + offsets[picks[at] + 1] - firsts[at]
    out = np.empty(ends[-1], items.dtype)
    for at in range(len(picks)):
        prefetch(items, firsts[min(at + _BLOCK, len(picks) - 1)])
        source = uint64(firsts[at])
        to = uint64(ends[at])
        for item in range(uint64(ends[at + 1]) - to):
            out[to + item] = items[source + item]
    return out, ends


@threaded
def _translate(task: int, tasks: int, table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    first, last = share(task, tasks, len(ids))
    for at in range(uint64(first), uint64(last)):
        out[at] = table[uint64(ids[at])]


def translate(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """`table[ids]`, on all threads and without a 64-bit copy of `ids`."""
    out = np.empty(ids.shape, table.dtype)
    _translate(table, ids.ravel(), out.ravel())
    return out


@threaded
def decode(
    task: int,
    tasks: int,
    codes: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each code's key and row, where vocabulary `v` has `codes[bounds[v]:bounds[v + 1]]`.

    A code that is not in `starts[v]:starts[v + 1]` gets a key of its own, and the row 0.
    """
    found = out[0]
    places = out[1]
    for vocab in range(task, len(bounds) - 1, tasks):
        for at in range(uint64(bounds[vocab]), uint64(bounds[vocab + 1])):
            code = codes[at]
            ahead = codes[min(int64(at) + _AHEAD, len(codes) - 1)]
            prefetch(keys, ahead)
            prefetch(rows, ahead)
            if starts[vocab] <= code < starts[vocab + 1]:
                found[at] = keys[code]
                places[at] = rows[code] if len(rows) else 0
            else:
                found[at] = mix(uint64(code))
                places[at] = 0


@serial
def pick_codes(
    table: np.ndarray, places: np.ndarray, picks: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """`table[places[picks]]`, each of which adds one to `counts` unless that is empty."""
    out = np.empty(len(picks), table.dtype)
    found = np.zeros(len(table), np.int32)
    for at in range(len(picks)):
        place = uint64(places[uint64(picks[at])])
        out[at] = table[place]
        found[place] += 1
    if len(counts):
        for place in range(len(table)):
            counts[uint64(table[place])] += found[place]
    return out


def _in_blocks(out: np.ndarray, fill: Callable[[slice], object]) -> np.ndarray:
    """`out`, once `fill` has been given each block of its rows, on all threads."""
    in_parallel(fill, [slice(first, first + _ROWS) for first in range(0, len(out), _ROWS)])
    return out


def take_rows(values: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """`values[picks]`"""
    out = np.empty((len(picks), *values.shape[1:]), values.dtype)
    return _in_blocks(out, lambda rows: values.take(picks[rows], 0, out[rows], "wrap"))


@serial
def _transpose(columns: np.ndarray, out: np.ndarray) -> None:
    for block in range(0, len(out), 4 * _BLOCK):
        for column in range(len(columns)):
            for row in range(uint64(block), uint64(min(block + 4 * _BLOCK, len(out)))):
                out[row, column] = columns[column, row]


def side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray:
    """`np.stack(columns, 1)`, without a cache miss for each element."""
    out = np.empty((len(columns[0]), len(columns)), np.result_type(*columns))
    return _in_blocks(
        out, lambda rows: _transpose(np.array([one[rows] for one in columns]), out[rows])
    )


@serial
def count_ids(ids: np.ndarray, counts: np.ndarray) -> None:
    """Add one to `counts[id]` for each of `ids`."""
    for at in range(len(ids)):
        if at + 4 * _BLOCK < len(ids):
            prefetch(counts, ids[at + 4 * _BLOCK])
        counts[uint64(ids[at])] += 1
