"""Universal hashes of keys: `(a * mix(key) + b) mod 2^64`, of which the top bits are used.

The multipliers follow from a seed, so nothing is stored. int64 arithmetic wraps, as it must.
"""

import numpy as np
from numba import float32, int32, uint64

from leanrec.kernels.compiler.jit import share, threaded
from leanrec.kernels.compiler.simd import LANES, load, store
from leanrec.kernels.ids.hashing import PRIMES, mix

P2, P3 = (int(prime.view(np.int64)) for prime in PRIMES[1:3])
CODE_BITS = 20
CODE_STEP = 2.0 ** (1 - CODE_BITS)


@threaded
def buckets(
    task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, size: int, out: np.ndarray
) -> None:
    first, last = share(task, tasks, len(keys))
    for at in range(first, last):
        key = mix(uint64(keys[at]))
        for one in range(hashes.shape[1]):
            top = (key * uint64(hashes[0, one]) + uint64(hashes[1, one])) >> uint64(32)
            out[at, one] = (top * uint64(size)) >> uint64(32)


@threaded
def uniform(task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, out: np.ndarray) -> None:
    multipliers, addends = hashes[0], hashes[1]
    first, last = share(task, tasks, len(keys))
    width = out.shape[1]
    line = np.empty(out.shape[1], np.float32)
    for at in range(first, last):
        key = mix(uint64(keys[at]))
        for one in range(width):
            hashed = key * uint64(multipliers[one]) + uint64(addends[one])
            level = float32(int32(hashed >> uint64(64 - CODE_BITS)))
            line[one] = (level + float32(0.5)) * float32(CODE_STEP) - float32(1)
        for one in range(0, width, LANES):
            store(out, at * width + one, width - one, load(line, one, width - one))
