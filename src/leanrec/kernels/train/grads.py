"""The gradient of a batch's matrix, one vocabulary's rows at a time.

`matrix`, `index`, `vocabs`, `starts` and `sums` are as in `sums`. It comes from three sources:

- The linear and pairwise terms, whose gradients are `grads` times `times[0]` and `times[1]`.
- `gathered_grads`, which is `[many, batch, dim]`, for the fields `many`, which are in order.
- `recurring_grads`, for the `runs` of `recurring`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import aligned, inline, serial, threaded
from leanrec.kernels.compiler.lowering import BFLOAT16
from leanrec.kernels.compiler.simd import LANES, add, load, prefetch, splat, store


class GradParts(NamedTuple):
    """What a matrix's gradient is made from."""

    dim: int
    sums: np.ndarray
    grads: np.ndarray
    times: np.ndarray
    many: np.ndarray = np.empty(0, np.int64)
    gathered_grads: np.ndarray = np.empty(
        (0, 0, 0), np.int16 if BFLOAT16 else np.float32
    )  # one compile for both
    runs: np.ndarray = np.empty((0, 4), np.int64)
    recurring_grads: np.ndarray = np.empty((0, 0), np.float32)


@inline
def _pull(
    rows: np.ndarray, first: int, part: int, given: Any, place: int | None, out: tuple
) -> None:
    """Add each example's gradient, and that times a part of its summed vector, to its row's.

    The field may also have a `place` in `gathered_grads`. Without one, a shorter loop is compiled.
    """
    batch = len(rows)
    sums = given.sums
    grads = given.grads
    times = splat(given.times[1])
    totals, pulls = out
    dim = given.dim
    column = part * LANES
    for one in range(batch):
        row = rows[one] - first
        pull = splat(0.0)
        if part == 0:
            totals[uint64(row)] += grads[one]
        if len(sums):
            pull = splat(grads[one]) * times * load(sums, (part * batch + one) * LANES, LANES)
        if place is not None:
            at = (place * batch + one) * dim + column
            prefetch(given.gathered_grads, at + 4 * LANES * dim)
            add(pulls, row * LANES, LANES, pull + load(given.gathered_grads, at, dim - column))
        elif len(sums):
            add(pulls, row * LANES, LANES, pull)


@serial
def vocab_grads(
    values: np.ndarray,
    index: np.ndarray,
    vocabs: np.ndarray,
    vocab: int,
    first: int,
    given: GradParts,
    out: np.ndarray,
) -> None:
    """For `values`, the vocabulary's rows, which start at the matrix's row `first`.

    A vector's pairwise gradient is `sum(d * sums) - sum(d) * vector` over its examples.
    """
    count, width = values.shape
    dim = given.dim
    floats = out.ravel()
    pulls = aligned(count * LANES * (dim > 0))
    totals = np.zeros(count, np.float32)
    summed = given.times[0] != 0 or given.times[1] != 0
    for part in range(max(-(-dim // LANES), 1)):
        pulls.fill(0)
        place = 0
        for field in range(len(vocabs)):
            many = place < len(given.many) and given.many[place] == field
            if vocabs[field] == vocab and many:
                _pull(index[field], first, part, given, place, (totals, pulls))
            elif vocabs[field] == vocab and summed:
                _pull(index[field], first, part, given, None, (totals, pulls))
            place += many
        for run in given.runs:
            for row in range(count if vocabs[run[0]] == vocab else 0):
                at = (run[2] + row) * given.recurring_grads.shape[1] + part * LANES
                add(pulls, row * LANES, LANES, load(given.recurring_grads, at, LANES))
        for row in range(count if dim else 0):
            at = row * width + part * LANES
            left = dim - part * LANES
            itself = splat(totals[row] * given.times[1]) * load(values, at, left)
            store(out, at, left, load(pulls, row * LANES, LANES) - itself)
    for row in range(count if width > dim else 0):
        floats[uint64(row * width + dim)] = totals[row] * float32(given.times[0])


@threaded
def matrix_grads(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    vocabs: np.ndarray,
    starts: np.ndarray,
    given: GradParts,
    first: int,
    out: np.ndarray,
) -> None:
    """`vocab_grads` for the vocabularies from `first` on."""
    for vocab in range(first + task, len(starts) - 1, tasks):
        own = slice(starts[vocab], starts[vocab + 1])
        vocab_grads(matrix[own], index, vocabs, vocab, starts[vocab], given, out[own])
