"""The slope of a batch's matrix, one owner's rows at a time.

`matrix`, `index`, `owners`, `starts` and `sums` are as in `sums`. It comes from three sources:

- The linear and pairwise terms, whose slopes are `slopes` times `times[0]` and `times[1]`.
- `d_many`, which is `[many, batch, dim]`, for the fields `many`, which are in order.
- `d_few`, for the `runs` of `recurring`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import aligned, inline, serial, threaded
from leanrec.kernels.compiler.lowering import BFLOAT16
from leanrec.kernels.compiler.simd import LANES, add, load, prefetch, splat, store


class Sources(NamedTuple):
    """What a matrix's slope is made from."""

    dim: int
    sums: np.ndarray
    slopes: np.ndarray
    times: np.ndarray
    many: np.ndarray = np.empty(0, np.int64)
    d_many: np.ndarray = np.empty(
        (0, 0, 0), np.int16 if BFLOAT16 else np.float32
    )  # one compile for both
    runs: np.ndarray = np.empty((0, 4), np.int64)
    d_few: np.ndarray = np.empty((0, 0), np.float32)


@inline
def _pull(
    rows: np.ndarray, first: int, part: int, given: Any, place: int | None, out: tuple
) -> None:
    """Add each example's slope, and that times a part of its summed vector, to its row's.

    The field may also have a `place` in `d_many`. Without one, a shorter loop is compiled.
    """
    batch, sums, slopes, times = len(rows), given.sums, given.slopes, splat(given.times[1])
    (totals, pulls), dim, column = out, given.dim, part * LANES
    for one in range(batch):
        row, pull = rows[one] - first, splat(0.0)
        if part == 0:
            totals[uint64(row)] += slopes[one]
        if len(sums):
            pull = splat(slopes[one]) * times * load(sums, (part * batch + one) * LANES, LANES)
        if place is not None:
            at = (place * batch + one) * dim + column
            prefetch(given.d_many, at + 4 * LANES * dim)
            add(pulls, row * LANES, LANES, pull + load(given.d_many, at, dim - column))
        elif len(sums):
            add(pulls, row * LANES, LANES, pull)


@serial
def owner_slopes(
    values: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    owner: int,
    first: int,
    given: Sources,
    out: np.ndarray,
) -> None:
    """For `values`, the owner's rows, which start at the matrix's row `first`.

    By the pairwise term, a vector's slope is `sum(d * sums) - sum(d) * vector` over its examples.
    """
    (count, width), dim, floats = values.shape, given.dim, out.ravel()
    pulls, totals = aligned(count * LANES * (dim > 0)), np.zeros(count, np.float32)
    summed = given.times[0] != 0 or given.times[1] != 0
    for part in range(max(-(-dim // LANES), 1)):
        pulls.fill(0)
        place = 0
        for field in range(len(owners)):
            many = place < len(given.many) and given.many[place] == field
            if owners[field] == owner and many:
                _pull(index[field], first, part, given, place, (totals, pulls))
            elif owners[field] == owner and summed:
                _pull(index[field], first, part, given, None, (totals, pulls))
            place += many
        for run in given.runs:
            for row in range(count if owners[run[0]] == owner else 0):
                at = (run[2] + row) * given.d_few.shape[1] + part * LANES
                add(pulls, row * LANES, LANES, load(given.d_few, at, LANES))
        for row in range(count if dim else 0):
            at, left = row * width + part * LANES, dim - part * LANES
            itself = splat(totals[row] * given.times[1]) * load(values, at, left)
            store(out, at, left, load(pulls, row * LANES, LANES) - itself)
    for row in range(count if width > dim else 0):
        floats[uint64(row * width + dim)] = totals[row] * float32(given.times[0])


@threaded
def matrix_slopes(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    given: Sources,
    first: int,
    out: np.ndarray,
) -> None:
    """`owner_slopes` for the owners from `first` on."""
    for owner in range(first + task, len(starts) - 1, tasks):
        own = slice(starts[owner], starts[owner + 1])
        owner_slopes(matrix[own], index, owners, owner, starts[owner], given, out[own])
