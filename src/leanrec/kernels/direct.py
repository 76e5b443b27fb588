"""A table's whole part in a training step, as one kernel on the way in and one on the way back.

They run the kernels of `rows`, `sums` and `slopes` one vocabulary at a time, while its rows are in
cache. A vector is `gains[vocabulary] * mask[row] * (old[row] + scale[row] * weights[row])`, and an
empty array is left out of that.
"""

import numpy as np
from numba import int64, prange

from leanrec.kernels.jit import inline, share, threaded
from leanrec.kernels.rows import fetch, gather_rows, update_rows
from leanrec.kernels.simd import LANES, add, load, prefetch, splat, store
from leanrec.kernels.slopes import Sources, owner_slopes
from leanrec.kernels.sums import add_owners, join_groups

_AHEAD = 16


@inline
def _anchor(
    weights: np.ndarray, rows: np.ndarray, old: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    width = out.shape[1]
    for at in range(len(rows)):
        fetch(old, rows, at + _AHEAD, at + _AHEAD + 1)
        for column in range(0, width, LANES):
            left = width - column
            change = splat(scale[rows[at]]) * load(weights, at * width + column, left)
            store(
                out, at * width + column, left, load(old, rows[at] * width + column, left) + change
            )


@inline
def _mask(values: np.ndarray, rows: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for at in range(len(rows)):
        prefetch(mask, rows[min(at + 2 * _AHEAD, len(rows) - 1)] * width)
        for column in range(0, width, LANES):
            left = width - column
            kept = load(mask, rows[at] * width + column, left)
            store(out, at * width + column, left, load(values, at * width + column, left) * kept)


@inline
def _gain(values: np.ndarray, gains: np.ndarray, out: np.ndarray) -> None:
    count, width = out.shape
    for column in range(0, width, LANES):
        left = width - column
        gain = load(gains, column, left)
        for at in range(column, count * width, width):
            store(out, at, left, load(values, at, left) * gain)


@inline
def _sum_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    count, width = left.shape
    for column in range(0, width, LANES):
        summed, rest = splat(0.0), width - column
        for at in range(column, count * width, width):
            summed = summed + load(left, at, rest) * load(right, at, rest)
        store(out, column, rest, summed)


@threaded
def read(
    tasks: int,
    records: np.ndarray,
    clock: float,
    gains: np.ndarray,
    old: np.ndarray,
    scale: np.ndarray,
    mask: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    dim: int,
    sums: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill in the `weights` of `rows`, and their vectors in `matrix`, which may be the same array.

    `sums` and `terms` come from `sum_room`, or are empty if the matrix is not yet whole.
    """
    groups, batch = len(terms) or tasks, index.shape[1]
    for group in prange(groups):
        for owner in range(int64(group), len(starts) - 1, groups):
            own = slice(starts[owner], starts[owner + 1])
            gather_rows(records, rows[own], clock, weights[own])
            if len(old):
                _anchor(weights[own], rows[own], old, scale, matrix[own])
            if len(mask):
                _mask((matrix if len(old) else weights)[own], rows[own], mask, matrix[own])
            if len(gains):
                _gain(
                    (matrix if len(old) or len(mask) else weights)[own], gains[owner], matrix[own]
                )
        if len(terms):
            add_owners(matrix, index, owners, int64(group), dim, sums, terms)
    for task in prange(tasks if len(terms) else 0):
        first, last = share(task, tasks, batch)
        join_groups(sums, terms, first, last)


@threaded
def write(
    tasks: int,
    records: np.ndarray,
    clock: float,
    gains: np.ndarray,
    old: np.ndarray,
    scale: np.ndarray,
    mask: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    given: Sources,
    d_items: np.ndarray,
    rate: float,
) -> np.ndarray:
    """Step the rows that were read, and give the slope of the gains' logarithms.

    `d_items` is their slope as the items of lists, and may be empty.
    """
    vocabularies, width, d_gains = len(starts) - 1, matrix.shape[1], np.empty_like(gains)
    longest = 0
    for owner in range(vocabularies):
        longest = max(longest, starts[owner + 1] - starts[owner])
    for task in prange(tasks):
        room = np.empty((longest, width), np.float32)
        for owner in range(int64(task), vocabularies, tasks):
            first, last = starts[owner], starts[owner + 1]
            own, slopes = slice(first, last), room[: last - first]
            owner_slopes(matrix[own], index, owners, owner, first, given, slopes)
            for at in range(0, slopes.size if len(d_items) else 0, LANES):
                add(
                    slopes,
                    at,
                    slopes.size - at,
                    load(d_items, first * width + at, slopes.size - at),
                )
            if len(gains):
                _sum_products(slopes, matrix[own], d_gains[owner])
                _gain(slopes, gains[owner], slopes)
            if len(mask):
                _mask(slopes, rows[own], mask, slopes)
            for at in range(len(slopes) if len(old) else 0):
                for column in range(width):
                    slopes[at, column] *= scale[rows[first + at]]
            update_rows(records, rows[own], clock, weights[own], slopes, rate)
    return d_gains
