"""A backbone's whole sum, for scoring. No score depends on the rest of its batch.

`matrix` and `index` are as in `sums`. Examples go through in blocks that stay in cache. The first
layer is a sum of one product for each field, so a row that recurs in the batch has its product
worked out once. The products are always added in the fields' order, and so to the same digits.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.scratch import flat, take
from leanrec.kernels.compiler.simd import (
    LANES,
    WIDE,
    clamp,
    load,
    load_wide,
    splat,
    splat_wide,
    store_wide,
    total,
)
from leanrec.kernels.forward.readout import pool, read_out
from leanrec.kernels.forward.sums import add_fields, finish

_BLOCK, _BLOCK_IDS = 256, 10_000  # the most examples, and IDs, that go through a tile together
_SAMPLE, _MOST_FLOATS = 2048, 2_000_000  # examples in which to look for recurring rows; products


class Head(NamedTuple):
    """Each output is its `terms` times 1, the linear sum, the pairwise sum and the rest.

    The rest is the tower and the `readout`.
    """

    dim: int
    products: int
    """How many dot products of pairs of fields join the first layer: all of them, or none."""
    numbers: int
    """How many continuous features join it."""
    terms: np.ndarray
    widths: np.ndarray
    """Of the tower's layers, which have ReLU between them."""
    weights: np.ndarray
    """Each hidden layer as tiles of WIDE units: their biases, and then a line for each input. The
    last layer's weights and its bias follow."""
    readout: np.ndarray
    """The weights of `forward.readout`, which may have no rows."""


@inline
def _multiply(
    values: np.ndarray, inputs: int, lines: np.ndarray, out: np.ndarray, jobs: np.ndarray
) -> None:
    """For each `at, to` in `jobs`: `out[to:][:WIDE] = values[at:][:inputs] @ lines`."""
    whole = len(jobs) - len(jobs) % 4
    for job in range(0, whole, 4):
        a = b = c = d = splat_wide(0.0)
        p = jobs[job, 0]
        q = jobs[job + 1, 0]
        r = jobs[job + 2, 0]
        s = jobs[job + 3, 0]
        for step in range(inputs):
            line = load_wide(lines, step * WIDE)
            a = a + splat_wide(values[uint64(p + step)]) * line
            b = b + splat_wide(values[uint64(q + step)]) * line
            c = c + splat_wide(values[uint64(r + step)]) * line
            d = d + splat_wide(values[uint64(s + step)]) * line
        store_wide(out, jobs[job, 1], a)
        store_wide(out, jobs[job + 1, 1], b)
        store_wide(out, jobs[job + 2, 1], c)
        store_wide(out, jobs[job + 3, 1], d)
    for job in range(whole, len(jobs)):
        a = splat_wide(0.0)
        p = jobs[job, 0]
        for step in range(inputs):
            a = a + splat_wide(values[uint64(p + step)]) * load_wide(lines, step * WIDE)
        store_wide(out, jobs[job, 1], a)


@inline
def _multiply_fields(
    matrix: np.ndarray,
    dim: int,
    lines: np.ndarray,
    out: np.ndarray,
    jobs: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """`_multiply` for a tile of the first layer. Field `f`'s jobs start at `bounds[f]`."""
    for field in range(len(bounds) - 1):
        own = jobs[bounds[field] : bounds[field + 1]]
        _multiply(flat(matrix), dim, lines[(1 + field * dim) * WIDE :], out, own)


@inline
def _find_recurring(
    sample: np.ndarray,
    width: int,
    most: int,
    places: np.ndarray,
    jobs: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Make a job for the first `most` rows that a field reads twice.

    `places[row]` is 1 more than its number.
    """
    count = 0
    for field in range(len(sample)):
        for row in sample[field]:
            if places[row] == -1 - field and count - bounds[field] < most:
                jobs[count, 0], jobs[count, 1] = row * width, count * WIDE
                places[row] = count = count + 1
            elif places[row] <= 0:
                places[row] = -1 - field
        bounds[field + 1] = count


@inline
def _find_others(
    block: np.ndarray,
    width: int,
    places: np.ndarray,
    recurring: np.ndarray,
    jobs: np.ndarray,
    bounds: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Make jobs for the other rows. `parts[example, field]` is where its product is to be found.

    Those of the jobs come first, with room for `parts.size` of them, and then the recurring ones.
    """
    count = 0
    for field in range(len(block)):
        low = recurring[field]
        high = recurring[field + 1]
        for example in range(block.shape[1]):
            row = block[field, example]
            place = places[uint64(row)] - 1
            new = (place < low) | (place >= high)
            jobs[uint64(count), 0], jobs[uint64(count), 1] = row * width, count * WIDE
            parts[example, field] = (count if new else parts.size + place) * WIDE
            count += new
        bounds[field + 1] = count


@inline
def _extra_inputs(
    matrix: np.ndarray, block: np.ndarray, numbers: np.ndarray, head: Head, out: np.ndarray
) -> None:
    """For each example of the block, its fields' dot products and then its numbers."""
    width = matrix.shape[1]
    for example in range(block.shape[1]):
        pair = 0
        for left in range(len(block) if head.products else 0):
            for right in range(left + 1, len(block)):
                a, b = block[left, example] * width, block[right, example] * width
                summed = splat(0.0)
                for column in range(0, head.dim, LANES):
                    rest = head.dim - column
                    summed = summed + load(matrix, a + column, rest) * load(
                        matrix, b + column, rest
                    )
                out[example, pair] = total(summed)
                pair += 1
        for number in range(head.numbers):
            out[example, pair + number] = numbers[example, number]


@inline
def _relu(value: Any) -> Any:
    return clamp(value, splat_wide(0.0), splat_wide(np.inf))


@inline
def _later_layers(
    widths: np.ndarray, weights: np.ndarray, values: np.ndarray, jobs: np.ndarray, out: np.ndarray
) -> None:
    """From the first layer's `values[0]` to the last's, in `out`. Each has a line per example."""
    at = 0
    stride = values.shape[2]
    for example in range(len(out)):
        jobs[example, 0] = jobs[example, 1] = example * stride
    for layer in range(1, len(widths) - 1):
        before = flat(values[1 - layer % 2])
        for unit in range(0, widths[layer], WIDE):
            own = flat(values[layer % 2])[unit:]
            inputs = widths[layer - 1]
            _multiply(before, inputs, weights[at + WIDE :], own, jobs[: len(out)])
            for to in range(0, len(out) * stride, stride):
                store_wide(own, to, _relu(load_wide(own, to) + load_wide(weights, at)))
            at += (inputs + 1) * WIDE
    for example in range(len(out)):
        own = values[len(widths) % 2, example, : widths[-2]]
        for output in range(widths[-1]):
            bias = weights[len(weights) - widths[-1] + output]
            out[example, output] = read_out(own, weights[at:], output) + bias


@serial
def score_some(
    scratch: Any,
    matrix: np.ndarray,
    index: np.ndarray,
    numbers: np.ndarray,
    head: Head,
    first: int,
    out: np.ndarray,
) -> None:
    """Fill `out`, `[examples, outputs]`, with the raw outputs of the examples from `first`."""
    dim, terms, widths, weights = head.dim, head.terms, head.widths, head.weights
    extras = head.products + head.numbers
    fields = len(index)
    width = matrix.shape[1]
    capacity = max(min(len(out), _BLOCK, max(_BLOCK_IDS // fields // 4 * 4, 64)), 1)
    tiles = -(-widths[0] // WIDE) if len(widths) else 0
    span = (fields * dim + extras + 1) * WIDE
    sample = min(len(out) // 2, _SAMPLE) if tiles else 0
    most = min(sample // 2, _MOST_FLOATS // (fields * max(tiles, 1) * WIDE))
    places = take(scratch, len(matrix) if tiles else 0, np.int32)
    places.fill(0)
    jobs = take(scratch, (fields * max(most, capacity), 2), np.int64)
    recurring = take(scratch, fields + 1, np.int64)
    others = take(scratch, fields + 1, np.int64)
    recurring[0] = others[0] = 0
    parts = take(scratch, (capacity, fields), np.int32)
    _find_recurring(index[:, first : first + sample], width, most, places, jobs, recurring)
    new = parts.size * WIDE
    known = recurring[fields] * WIDE
    products = take(scratch, new + tiles * known if tiles else 0, np.float32)
    for tile in range(tiles):
        own = products[new + tile * known :]
        _multiply_fields(matrix, dim, weights[tile * span :], own, jobs, recurring)

    widest = 0
    for units in widths:
        widest = max(widest, units)
    # The odd stride spreads the examples over the cache's sets.
    stride = -(-widest // WIDE) * WIDE + LANES if tiles else 0
    values = take(scratch, (2, capacity, stride), np.float32)
    extra_inputs = take(scratch, (capacity, extras), np.float32)
    extra_sums = take(scratch, capacity * WIDE if extras else 0, np.float32)
    extra_jobs = take(scratch, (capacity, 2), np.int64)
    for example in range(capacity):
        extra_jobs[example, 0], extra_jobs[example, 1] = example * extras, example * WIDE
    every = take(scratch, fields if terms[0, 1] or terms[0, 2] else 0, np.int64)
    for field in range(len(every)):
        every[field] = field
    pieces = -(-dim // LANES) * (terms[0, 2] != 0)
    pooled = take(scratch, head.readout.shape[1], np.float32)
    rest = take(scratch, (capacity, len(terms)), np.float32)
    flat(rest).fill(0)
    for start in range(first, first + len(out), capacity):
        size = min(capacity, first + len(out) - start)
        vectors = take(scratch, (pieces, size, LANES), np.float32)
        found = take(scratch, (2, size), np.float32)
        flat(vectors).fill(0)
        flat(found).fill(0)
        add_fields(matrix, index, every, start, dim, vectors, found)
        finish(vectors, 0, size, found)
        if tiles:
            block = index[:, start : start + size]
            _find_others(block, width, places, recurring, jobs, others, parts)
            if extras:
                _extra_inputs(matrix, block, numbers[start:], head, extra_inputs)
            for tile in range(tiles):
                _multiply_fields(matrix, dim, weights[tile * span :], products, jobs, others)
                if extras:
                    lines = weights[(tile + 1) * span - extras * WIDE :]
                    _multiply(flat(extra_inputs), extras, lines, extra_sums, extra_jobs[:size])
                for example in range(size):
                    sums = load_wide(weights, tile * span)
                    if extras:
                        sums = sums + load_wide(extra_sums, example * WIDE)
                    for at in parts[example]:
                        sums = sums + load_wide(products, at + (at >= new) * tile * known)
                    store_wide(values, example * stride + tile * WIDE, _relu(sums))
            _later_layers(widths, weights[tiles * span :], values, jobs, rest[:size])
        for at in range(size):
            if len(pooled):
                pool(matrix, index, start + at, pooled)
            for output in range(len(terms)):
                times = terms[output]
                dense = rest[at, output] + read_out(pooled, head.readout, output)
                summed = times[1] * found[0, at] + times[2] * found[1, at] + times[3] * dense
                out[start - first + at, output] = times[0] + summed


@threaded
def score(
    task: int,
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    numbers: np.ndarray,
    head: Head,
    out: np.ndarray,
) -> None:
    """`score_some` for all the examples."""
    first, last = share(task, tasks, len(out))
    score_some(None, matrix, index, numbers, head, first, out[first:last])


NO_NUMBERS = np.empty((0, 0), np.float32)
