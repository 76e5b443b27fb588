"""Many independent hashes of each key, for the methods that store no vocabulary.

Each is `(a * mix(key) + b) mod 2^64`, of which the top bits are used. `hashes` is `[2, count]`:
every `a`, then every `b`. They follow from a seed, so nothing is stored.
"""

import numpy as np
from numba import float32, int32, uint64

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, load, store
from leanrec.kernels.ids.hashing import mix, mixed

CODE_BITS = 20
CODE_STEP = 2.0 ** (1 - CODE_BITS)


def hash_family(count: int, seed: int) -> np.ndarray:
    """int64 `[2, count]`: the odd multiplier and the addend of each of `count` hashes."""
    start = mixed(np.array([seed + 1], np.int64)).view(np.int64)
    numbers = mixed(start + np.arange(2 * count)).view(np.int64)
    return np.array([numbers[::2] | 1, numbers[1::2]])


@threaded
def hash_buckets(
    task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, size: int, out: np.ndarray
) -> None:
    """Each hash as a bucket below `size`."""
    first, last = share(task, tasks, len(keys))
    for at in range(first, last):
        key = mix(uint64(keys[at]))
        for one in range(hashes.shape[1]):
            top = (key * uint64(hashes[0, one]) + uint64(hashes[1, one])) >> uint64(32)
            out[at, one] = (top * uint64(size)) >> uint64(32)


@inline
def fill_levels(key: int, hashes: np.ndarray, line: np.ndarray) -> None:
    """Each hash as one of `2^CODE_BITS` evenly spaced levels inside (-1, 1)."""
    multipliers = hashes[0]
    addends = hashes[1]
    bits = mix(uint64(key))
    for one in range(len(line)):
        hashed = bits * uint64(multipliers[one]) + uint64(addends[one])
        level = float32(int32(hashed >> uint64(64 - CODE_BITS)))
        line[one] = (level + float32(0.5)) * float32(CODE_STEP) - float32(1)


@threaded
def hash_levels(
    task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, out: np.ndarray
) -> None:
    """`fill_levels` for each key, as float32 or bfloat16."""
    first, last = share(task, tasks, len(keys))
    width = out.shape[1]
    line = np.empty(out.shape[1], np.float32)
    for at in range(first, last):
        fill_levels(keys[at], hashes, line)
        for one in range(0, width, LANES):
            store(out, at * width + one, width - one, load(line, one, width - one))
