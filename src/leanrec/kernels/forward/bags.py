"""Pooling lists of rows into their means or weighted sums, and the gradients of that.

List `b` holds the rows `index[offsets[b]:offsets[b + 1]]`. Its sum stays in a register while later
rows are fetched. Going back, lists share rows, so each thread adds into its own copy of the
gradient. A row's last float, its linear weight, is `lone` if it would need a vector to itself.
"""

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import aligned, inline, phased, serial, share, threaded
from leanrec.kernels.compiler.scratch import flat
from leanrec.kernels.compiler.simd import (
    LANES,
    add,
    in_vectors,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
)

_AHEAD = 16  # items


@inline
def _weight(weights: np.ndarray, item: int, length: int) -> float:
    return weights[uint64(item)] if len(weights) else float32(1) / float32(length)


@inline
def _fetch(matrix: np.ndarray, index: np.ndarray, item: int) -> None:
    at = index[uint64(min(item + _AHEAD, len(index) - 1))] * matrix.shape[1]
    prefetch(matrix, at)
    prefetch(matrix, at + max(matrix.shape[1], LANES) - 1)


@serial
def pool_rows(
    matrix: np.ndarray, index: np.ndarray, offsets: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """The forward kernel. With no `weights`, it takes means."""
    batch, width = out.shape
    floats = flat(matrix)
    target = flat(out)
    whole = max(in_vectors(width), 1)
    for bag in range(batch):
        first = offsets[bag]
        last = offsets[bag + 1]
        column = 0
        while column < whole:  # too short for the unrolled loop of a `range`
            summed = splat(0.0)
            lone = float32(0)
            item = first
            while item < last:
                _fetch(matrix, index, item)
                at = index[uint64(item)] * width
                weight = _weight(weights, item, last - first)
                row = load(floats, at + column, whole - column)
                summed = multiply_add(splat(weight), row, summed)
                lone += weight * floats[uint64(at + width - 1)]
                item += 1
            target[uint64((bag + 1) * width - 1)] = lone
            store(target, bag * width + column, whole - column, summed)
            column += LANES


@threaded
def pool_into(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """`pool_rows` on all threads."""
    first, last = share(task, tasks, len(out))
    pool_rows(matrix, index, offsets[first:], weights, out[first:last])


@serial
def _add_to_copy(
    group: int,
    groups: int,
    index: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    sums: np.ndarray,
    lones: np.ndarray,
) -> None:
    """`sums` is `[groups, parts, rows, LANES]`, so that no vector straddles cache lines."""
    batch, width = gradient.shape
    grads = gradient.ravel()
    start, stop = share(group, groups, batch)
    own_lones = lones[group]
    own_lones.fill(0)
    sums[group].fill(0)
    for part in range(sums.shape[1]):
        own = sums[group, part]
        left = in_vectors(width) - part * LANES
        for bag in range(start, stop):
            item = offsets[uint64(bag)]
            last = offsets[uint64(bag + 1)]
            grad = load(grads, bag * width + part * LANES, left)
            length = last - item
            lone = grads[uint64((bag + 1) * width - 1)]
            while item < last:
                _fetch(own, index, item)
                row = index[uint64(item)]
                weight = _weight(weights, item, length)
                add(own, row * LANES, LANES, splat(weight) * grad)
                if part == 0:
                    own_lones[uint64(row)] += weight * lone
                item += 1


@serial
def _join_copies(
    task: int, tasks: int, sums: np.ndarray, lones: np.ndarray, out: np.ndarray
) -> None:
    groups, parts, rows, _ = sums.shape
    width = out.shape[1]
    floats = out.ravel()
    first, last = share(task, tasks, rows)
    whole = in_vectors(width)
    for part in range(parts):
        for row in range(first, last):
            summed = splat(0.0)
            lone = float32(0)
            copy = 0
            while copy < groups:
                summed = summed + load(sums, ((copy * parts + part) * rows + row) * LANES, LANES)
                lone += lones[copy, uint64(row)]
                copy += 1
            if whole:
                store(floats, row * width + part * LANES, whole - part * LANES, summed)
            if whole < width:
                floats[uint64(row * width + whole)] = lone


@phased
def pool_grads(
    tasks: int,
    index: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
) -> None:
    """The backward kernel: the matrix's gradient, from the `gradient` of the lists' vectors."""
    rows = len(out)
    parts = max(-(-in_vectors(out.shape[1]) // LANES), 1)
    # Each group of lists adds into a copy of its own, so it needs an item for each row to pay.
    groups = max(min(tasks, len(index) // max(rows, 1)), 1)
    sums = aligned(groups * parts * rows * LANES).reshape(groups, parts, rows, LANES)
    lones = np.empty((groups, rows), np.float32)
    fork(_add_to_copy, groups, (index, offsets, weights, gradient, sums, lones))
    fork(_join_copies, tasks, (sums, lones, out))


@serial
def dot_rows(
    matrix: np.ndarray, index: np.ndarray, offsets: np.ndarray, queries: np.ndarray, out: np.ndarray
) -> None:
    """Each item's row times its list's query."""
    batch, width = queries.shape
    for bag in range(batch):
        item = offsets[bag]
        while item < offsets[bag + 1]:
            _fetch(matrix, index, item)
            summed = splat(0.0)
            at = index[uint64(item)] * width
            column = 0
            while column < width:
                query = load(queries, bag * width + column, width - column)
                summed = summed + query * load(matrix, at + column, width - column)
                column += LANES
            out[uint64(item)] = total(summed)
            item += 1


@threaded
def dot_into(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    queries: np.ndarray,
    out: np.ndarray,
) -> None:
    """`dot_rows` on all threads."""
    first, last = share(task, tasks, len(queries))
    dot_rows(matrix, index, offsets[first:], queries[first:last], out)
