"""Finding the row of a key, in sorted sets that stay packed in memory.

A value's high bits pick a bucket in a directory, and a binary search of that bucket's packed low
bits gives its place, and so its row. Each vocabulary has two sets: the keys that it stores
exactly, and fingerprints of the others. A key in neither gets the row before them, the unseen row.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import inline, serial, threaded
from leanrec.kernels.compiler.simd import prefetch
from leanrec.kernels.ids.bits import read
from leanrec.kernels.ids.hashing import MISSING, mix

SMALL = 2**48
"""Keys of lesser magnitude are always stored exactly: nearly all of them are integer IDs."""
SALT = 0x2545F4914F6CDD1D
"""Added to a key once for each vocabulary before its own, so that equal keys hash apart."""

_AHEAD, _TURN = 8, 1024  # keys
_CACHED = 4096  # buckets

SET = np.dtype(
    [
        ("first_row", np.int64),
        ("buckets", np.int64),
        ("directory_at", np.int64),
        ("low_bits", np.int64),
        ("bits_at", np.int64),
    ]
)


class IndexTables(NamedTuple):
    """A key index. Vocabulary `v` has the exact set `2 * v`, and the fingerprints `2 * v + 1`."""

    least: np.ndarray  # each vocabulary's least exact key
    print_bits: np.ndarray  # the length of its fingerprints, or 0
    sets: np.ndarray  # of SET
    directory: np.ndarray  # where each bucket starts in its set
    words: np.ndarray  # the low bits


@inline
def _row(tables: IndexTables, entry: np.void, value: np.uint64) -> int:
    width = entry["low_bits"]
    bucket = value >> uint64(width)
    if bucket >= uint64(entry["buckets"]):
        return -1
    wanted = value - (bucket << uint64(width))
    at = entry["directory_at"] + int64(bucket)
    low = int64(tables.directory[at])
    high = int64(tables.directory[at + 1])
    while low < high:
        middle = (low + high) >> 1
        found = read(tables.words, entry["bits_at"] + middle * width, width)
        if found == wanted:
            return entry["first_row"] + middle
        if found < wanted:
            low = middle + 1
        else:
            high = middle
    return -1


@inline
def _asked(tables: IndexTables, vocab: int, key: int) -> tuple[int, np.uint64]:
    """The set in which a key would be, and its value there. The set is -1 if it can be in none."""
    least = tables.least[vocab]
    print_bits = tables.print_bits[vocab]
    if key == MISSING:
        return 2 * vocab, uint64(0)
    if print_bits and not -SMALL < key < SMALL:
        return 2 * vocab + 1, mix(uint64(key)) >> uint64(64 - print_bits)
    return 2 * vocab if key >= least else -1, uint64(key) - uint64(least) + uint64(1)


@inline
def row_of(tables: IndexTables, vocab: int, key: int) -> int:
    """The row of a key in one vocabulary."""
    place, value = _asked(tables, vocab, key)
    row = _row(tables, tables.sets[place], value) if place >= 0 else -1
    return row if row >= 0 else tables.sets[2 * vocab]["first_row"] - 1


@inline
def _fetch(tables: IndexTables, vocab: int, key: int, bucket_too: bool) -> None:
    """Start fetching a key's place in the directory or, once that is here, its bucket."""
    place, value = _asked(tables, vocab, key)
    entry = tables.sets[max(place, 0)]
    bucket = min(value >> uint64(entry["low_bits"]), uint64(entry["buckets"]))
    at = entry["directory_at"] + int64(bucket)
    if bucket_too:
        first_bit = entry["bits_at"] + tables.directory[at] * entry["low_bits"]
        prefetch(tables.words, first_bit // 64)
        prefetch(tables.words, (first_bit + 8 * entry["low_bits"]) // 64)
    else:
        prefetch(tables.directory, at)


@serial
def _find_some(
    keys: np.ndarray,
    bounds: np.ndarray,
    tables: IndexTables,
    first: int,
    last: int,
    rows: np.ndarray,
) -> None:
    sets = tables.sets
    for vocab in range(len(bounds) - 1):
        stop = min(bounds[vocab + 1], last)
        large = sets[2 * vocab]["buckets"] + sets[2 * vocab + 1]["buckets"] > _CACHED
        for at in range(max(bounds[vocab], first), stop):
            if large:
                _fetch(tables, vocab, keys[min(at + 2 * _AHEAD, stop - 1)], False)
                _fetch(tables, vocab, keys[min(at + _AHEAD, stop - 1)], True)
            rows[at] = row_of(tables, vocab, keys[at])


@threaded
def find(
    task: int,
    tasks: int,
    keys: np.ndarray,
    bounds: np.ndarray,
    tables: IndexTables,
    rows: np.ndarray,
) -> None:
    """Fill `rows`. Vocabulary `v` has the keys `bounds[v]:bounds[v + 1]`."""
    # Threads take turns, because a large vocabulary's keys miss the cache more.
    for first in range(task * _TURN, len(keys), tasks * _TURN):
        _find_some(keys, bounds, tables, first, first + _TURN, rows)


@inline
def with_salt(key: int, vocab: int) -> int:
    """The key as a layer that hashes is given it."""
    return int64(uint64(key) + uint64(vocab) * uint64(SALT))


@serial
def describe(
    keys: np.ndarray, found: np.ndarray, bounds: np.ndarray, unseen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each key with its salt, its row, and whether that is its own.

    A row of `found` is raised to its vocabulary's `unseen` row, which is the first.
    """
    salted = np.empty_like(keys)
    rows = np.empty_like(found)
    known = np.empty(len(keys), np.bool_)
    for vocab in range(len(bounds) - 1):
        first = unseen[vocab]
        for at in range(uint64(bounds[vocab]), uint64(bounds[vocab + 1])):
            salted[at] = with_salt(keys[at], vocab)
            rows[at] = max(found[at], first)
            known[at] = found[at] > first
    return salted, rows, known
