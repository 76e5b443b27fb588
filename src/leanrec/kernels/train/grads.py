"""The gradient of a batch's matrix, one vocabulary's rows at a time.

A row's gradient is summed over all its uses before the row is written, by the one thread that has
its vocabulary. `fields` and `sums` are as in `forward.sums`. The gradient has four parts:

- The linear and pairwise terms, whose gradients are `grads` times `times[0]` and `times[1]`.
- `gathered_grads`, which is `[many, batch, dim]`, for the fields `many`, which are in order.
- `recurring_grads`, for the `runs` of `recurring`.
- `pooled_grads`, as `readout` leaves them, in place of the first part if there are several outputs.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.jit import aligned, inline, serial, threaded
from leanrec.kernels.compiler.lowering import BFLOAT16
from leanrec.kernels.compiler.simd import LANES, add, load, prefetch, splat, store
from leanrec.kernels.forward.sums import FieldRows
from leanrec.kernels.train.readout import add_pooled_grads
from leanrec.kernels.train.recurring import RUN


class GradParts(NamedTuple):
    """What a matrix's gradient is made from."""

    dim: int
    sums: np.ndarray
    grads: np.ndarray
    times: np.ndarray
    many: np.ndarray = np.empty(0, np.int64)
    # Of the type that a tower gives, so that one compiled kernel serves with and without one.
    gathered_grads: np.ndarray = np.empty((0, 0, 0), np.int16 if BFLOAT16 else np.float32)
    runs: np.ndarray = np.empty(0, RUN)
    recurring_grads: np.ndarray = np.empty((0, 0), np.float32)
    pooled_grads: np.ndarray = np.empty((0, 0), np.float32)


class Uses(NamedTuple):
    """Vocabulary `v` has the `fields[bounds[v]:bounds[v + 1]]`, in order."""

    fields: np.ndarray
    bounds: np.ndarray
    places: np.ndarray
    """Each field's place among `many`, or -1."""
    products: np.ndarray
    """The first product of each field's run, or -1."""


@inline
def _add_uses(
    rows: np.ndarray, first: int, part: int, given: GradParts, place: int | None, out: tuple
) -> None:
    """Add each example's gradient, and that times a part of its summed vector, to its row's.

    The field may also have a `place` in `gathered_grads`. Without one, a shorter loop is compiled.
    """
    batch = len(rows)
    sums = given.sums
    grads = given.grads
    gathered_grads = given.gathered_grads
    times = splat(given.times[1])
    raw_grads, vector_grads = out
    dim = given.dim
    column = part * LANES
    for one in range(batch):
        row = rows[one] - first
        grad = splat(0.0)
        if part == 0:
            raw_grads[uint64(row)] += grads[one]
        if len(sums):
            grad = splat(grads[one]) * times * load(sums, (part * batch + one) * LANES, LANES)
        if place is not None:
            at = (place * batch + one) * dim + column
            prefetch(gathered_grads, at + 4 * LANES * dim)
            add(vector_grads, row * LANES, LANES, grad + load(gathered_grads, at, dim - column))
        elif len(sums):
            add(vector_grads, row * LANES, LANES, grad)


@serial
def field_uses(fields: FieldRows, given: GradParts) -> Uses:
    """Found once for all the vocabularies, so that none has to search the fields."""
    vocabs = fields.vocabs
    count = len(vocabs)
    uses = np.full((3, count), -1)
    bounds = np.zeros(len(fields.starts), np.int64)
    for vocab in vocabs:
        bounds[vocab] += 1
    for vocab in range(1, len(bounds)):
        bounds[vocab] += bounds[vocab - 1]
    for field in range(count - 1, -1, -1):  # each vocabulary's end moves back to its start
        bounds[vocabs[field]] -= 1
        uses[0, bounds[vocabs[field]]] = field
    for place in range(len(given.many)):
        uses[1, given.many[place]] = place
    for run in given.runs:
        uses[2, run["field"]] = run["first_product"]
    return Uses(uses[0], bounds, uses[1], uses[2])


@serial
def vocab_grads(
    fields: FieldRows, uses: Uses, vocab: int, given: GradParts, out: np.ndarray
) -> None:
    """Write the gradients of one vocabulary's rows.

    A vector's pairwise gradient is `sum(grad * sums) - sum(grad) * vector` over its examples.
    """
    own = uses.fields[uses.bounds[vocab] : uses.bounds[vocab + 1]]
    first = fields.starts[vocab]
    values = fields.matrix[first : fields.starts[vocab + 1]]
    count, width = values.shape
    dim = given.dim
    floats = out.ravel()
    vector_grads = aligned(count * LANES if dim else 0)
    raw_grads = np.zeros(count, np.float32)
    summed = given.times[0] != 0 or given.times[1] != 0
    for part in range(max(-(-dim // LANES), 1)):
        vector_grads.fill(0)
        for field in own:
            place = uses.places[field]
            if place >= 0:
                _add_uses(fields.rows[field], first, part, given, place, (raw_grads, vector_grads))
            elif summed:
                _add_uses(fields.rows[field], first, part, given, None, (raw_grads, vector_grads))
        for field in own:
            if uses.products[field] >= 0:
                for row in range(count):
                    at = (uses.products[field] + row) * given.recurring_grads.shape[1]
                    grad = load(given.recurring_grads, at + part * LANES, LANES)
                    add(vector_grads, row * LANES, LANES, grad)
        if dim:
            for row in range(count):
                at = row * width + part * LANES
                left = dim - part * LANES
                itself = splat(raw_grads[row] * given.times[1]) * load(values, at, left)
                store(out, at, left, load(vector_grads, row * LANES, LANES) - itself)
    if width > dim:
        for row in range(count):
            floats[uint64(row * width + dim)] = raw_grads[row] * float32(given.times[0])
    if len(given.pooled_grads):
        for field in own:
            add_pooled_grads(given.pooled_grads, fields.rows[field], first, values, out)


@threaded
def matrix_grads(
    task: int, tasks: int, fields: FieldRows, given: GradParts, first: int, out: np.ndarray
) -> None:
    """`vocab_grads` for the vocabularies from `first` on."""
    starts = fields.starts
    uses = field_uses(fields, given)
    for vocab in range(first + task, len(starts) - 1, tasks):
        vocab_grads(fields, uses, vocab, given, out[starts[vocab] : starts[vocab + 1]])
