"""Product quantisation: finding a codebook's nearest entries, reading them, and their gradient.

`codebook` is `[entries, width]`, and `groups` has the group of each column, in rising order.
`codes` is `[vectors, groups]`. Column `c` of a vector is `codebook[codes[vector, groups[c]], c]`.
"""

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import share, threaded
from leanrec.kernels.compiler.simd import LANES, clamp, load, splat, store, where_positive

_FAR = 1e30


@threaded
def nearest_into(
    task: int,
    tasks: int,
    vectors: np.ndarray,
    choices: np.ndarray,
    codebook: np.ndarray,
    groups: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Fill `codes`. A vector may use only the first `choices[vector]` entries.

    Each lane holds one vector, so that no step compares lanes with each other.
    """
    entries, width = codebook.shape
    starts = np.searchsorted(groups, np.arange(codes.shape[1] + 1))
    columns = np.zeros((width, LANES), np.float32)
    limits = np.zeros(LANES, np.float32)
    found = np.zeros(LANES, np.float32)
    zero = splat(0.0)
    far = splat(_FAR)
    first, last = share(task, tasks, len(vectors))
    for block in range(first, last, LANES):
        count = min(LANES, last - block)
        for lane in range(count):
            limits[lane] = choices[uint64(block + lane)]
            for column in range(width):
                columns[column, lane] = vectors[uint64(block + lane), column]
        limit = load(limits, 0, LANES)
        for group in range(codes.shape[1]):
            least = far
            code = zero
            for entry in range(entries):
                number = splat(float32(entry))
                distance = far - where_positive(limit - number, far)
                at = starts[group]
                while at < starts[group + 1]:
                    gap = load(columns, at * LANES, LANES) - splat(codebook[entry, uint64(at)])
                    distance = distance + gap * gap
                    at += 1
                code = code + where_positive(least - distance, number - code)
                least = clamp(distance, zero, least)
            store(found, 0, LANES, code)
            for lane in range(count):
                codes[uint64(block + lane), group] = found[lane]


@threaded
def decode(
    task: int,
    tasks: int,
    codes: np.ndarray,
    codebook: np.ndarray,
    groups: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the vectors that `codes` stand for."""
    first, last = share(task, tasks, len(out))
    for at in range(uint64(first), uint64(last)):
        for column in range(out.shape[1]):
            out[at, column] = codebook[codes[at, uint64(groups[column])], column]


@threaded
def entry_grads(
    task: int,
    tasks: int,
    codes: np.ndarray,
    grads: np.ndarray,
    groups: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Add each thread's share of the codebook's gradient to its line of `parts`."""
    own = parts[task]
    first, last = share(task, tasks, len(grads))
    for at in range(uint64(first), uint64(last)):
        for column in range(grads.shape[1]):
            own[codes[at, uint64(groups[column])], column] += grads[at, column]
