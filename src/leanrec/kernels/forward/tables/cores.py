"""The product of one slice from each of a tensor train's three cores, and its gradient.

A vector is `[a, b, c]`, and is the sum over `r` and `s` of
`first[a, r] * middle[r, b, s] * last[c, s]`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.jit import inline, share, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, splat, store, total


class Slices(NamedTuple):
    """Some slices of each core, and the `places` of each vector's three among them."""

    first: np.ndarray
    """`[slices, a, rank]`"""
    middle: np.ndarray
    """`[slices, rank, b * rank]`"""
    last: np.ndarray
    """`[slices, c, rank]`"""
    places: np.ndarray
    """`[3, vectors]`"""


@inline
def _first_two(first: np.ndarray, middle: np.ndarray, one: int, two: int, out: np.ndarray) -> None:
    """Fill `out` with `first[one] @ middle[two]`."""
    _, rank, size = middle.shape
    for line in range(first.shape[1]):
        column = 0
        while column < size:
            summed = splat(0.0)
            inner = 0
            while inner < rank:
                row = load(middle, (two * rank + inner) * size + column, size - column)
                summed = summed + splat(first[uint64(one), line, uint64(inner)]) * row
                inner += 1
            store(out, line * size + column, size - column, summed)
            column += LANES


@threaded
def contract_into(task: int, tasks: int, given: Slices, out: np.ndarray) -> None:
    """Fill `out`, which is `[vectors, a * b, c]`."""
    first, middle, last, places = given
    _, lines, ends = out.shape
    rank = last.shape[2]
    partial = np.empty(lines * rank, np.float32)
    start, stop = share(task, tasks, len(out))
    for at in range(uint64(start), uint64(stop)):
        _first_two(first, middle, places[0, at], places[1, at], partial)
        for line in range(lines):
            for end in range(ends):
                summed = splat(0.0)
                column = 0
                while column < rank:
                    row = load(last, (places[2, at] * ends + end) * rank + column, rank - column)
                    summed = summed + row * load(partial, line * rank + column, rank - column)
                    column += LANES
                out[at, line, end] = total(summed)


@threaded
def slice_grads(
    task: int,
    tasks: int,
    given: Slices,
    grads: np.ndarray,
    first_parts: np.ndarray,
    middle_grads: np.ndarray,
    last_parts: np.ndarray,
) -> None:
    """Add up the slices' gradients, given the vectors' `grads`.

    Each middle slice belongs to one thread. The outer cores are small, so each thread has its own
    line of their `parts`.
    """
    first, middle, last, places = given
    _, lines, ends = grads.shape
    _, rank, size = middle.shape
    first_grads = first_parts[task]
    last_grads = last_parts[task]
    partial = np.empty(lines * rank, np.float32)
    partial_grads = np.empty(lines * rank, np.float32)
    start, stop = share(task, tasks, len(middle))
    for at in range(len(grads)):
        one = places[0, at]
        two = places[1, at]
        if not start <= two < stop:
            continue
        _first_two(first, middle, one, two, partial)
        for line in range(lines):
            column = 0
            while column < rank:
                left = rank - column
                values = load(partial, line * rank + column, left)
                summed = splat(0.0)
                for end in range(ends):
                    place = (places[2, at] * ends + end) * rank + column
                    grad = splat(grads[at, line, end])
                    summed = summed + grad * load(last, place, left)
                    add(last_grads, place, left, grad * values)
                store(partial_grads, line * rank + column, left, summed)
                column += LANES
        for line in range(first.shape[1]):
            for inner in range(rank):
                weight = splat(first[uint64(one), line, inner])
                summed = splat(0.0)
                column = 0
                while column < size:
                    left = size - column
                    place = (two * rank + inner) * size + column
                    grad = load(partial_grads, line * size + column, left)
                    summed = summed + grad * load(middle, place, left)
                    add(middle_grads, place, left, weight * grad)
                    column += LANES
                first_grads[uint64(one), line, inner] += total(summed)
