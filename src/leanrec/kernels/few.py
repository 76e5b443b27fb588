"""Scoring a few rows on the calling thread, where a call into PyTorch costs more than the work."""

import numpy as np
from numba import float32

from leanrec.kernels.buckets import bucket_key
from leanrec.kernels.find import row_of
from leanrec.kernels.hashing import MISSING, cross
from leanrec.kernels.jit import inline, serial
from leanrec.kernels.simd import LANES, load, splat, store, total

_TILE = 4 * LANES


@serial
def table_rows(
    keys: np.ndarray,
    ends: np.ndarray,
    numbers: np.ndarray,
    size: int,
    fields: np.ndarray,
    sources: np.ndarray,
    edges: np.ndarray,
    index: tuple,
    counters: tuple,
    levels: np.ndarray,
    unseen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The table's row for each ID, example after example and field after field, and their bounds.

    A line of `fields` is a vocabulary, a counter or -1, and a range of `sources`. A source is an
    ID column or -1, a numeric column, a part, and a range of `edges`. `unseen[0]` counts each
    field's IDs that have no row, and `unseen[1]` all that are not missing.
    """
    id_columns, numeric_columns = (len(ends) - 1) // size, len(numbers) // size
    rows = np.empty(len(keys) + size * len(fields), np.int64)
    bounds, done = np.zeros(size * len(fields) + 1, np.int64), 0
    for example in range(size):
        for field in range(len(fields)):
            owner, counter, first, last = fields[field]
            cell = example * id_columns + sources[first, 0]
            for item in range(ends[cell + 1] - ends[cell] if sources[first, 0] >= 0 else 1):
                key = 0
                for source in range(first, last):
                    ids, numeric, part, low, high = sources[source]
                    if ids >= 0:
                        own = keys[ends[example * id_columns + ids] + item]
                    else:
                        value = numbers[example * numeric_columns + numeric]
                        own = bucket_key(value, edges[low:high], part)
                    key = own if source == first else cross(key, own)
                if counter >= 0:
                    key = levels[row_of(counters, counter, key)]
                rows[done] = row_of(index, owner, key)
                if key != MISSING:
                    unseen[0, field] += rows[done] < index[2][2 * owner]["first_row"]
                    unseen[1, field] += 1
                done += 1
            bounds[example * len(fields) + field + 1] = done
    return rows[:done], bounds


@inline
def _layer(weights: np.ndarray, at: int, inputs: int, values: np.ndarray, out: np.ndarray) -> None:
    """`weights[at:]` holds the bias and then a line for each input, each of `len(out)` floats."""
    units = len(out)
    for column in range(0, units, _TILE):
        line = at + column
        a, b = load(weights, line, LANES), load(weights, line + LANES, LANES)
        c, d = load(weights, line + 2 * LANES, LANES), load(weights, line + 3 * LANES, LANES)
        for source in range(inputs):
            value, line = splat(values[source]), line + units
            a, b = (
                a + value * load(weights, line, LANES),
                b + value * load(weights, line + LANES, LANES),
            )
            c = c + value * load(weights, line + 2 * LANES, LANES)
            d = d + value * load(weights, line + 3 * LANES, LANES)
        store(out, column, min(units - column, LANES), a)
        for tile, sums in ((1, b), (2, c), (3, d)):
            if column + tile * LANES < units:
                store(out, column + tile * LANES, units - column - tile * LANES, sums)


SLACK = _TILE
"""Floats that `chances` may read past the last weight."""


@serial
def chances(
    vectors: np.ndarray,
    bounds: np.ndarray,
    fields: int,
    dim: int,
    terms: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """The sigmoid of `terms` times 1, the linear sum, the pairwise sum and the tower's output.

    A field is the mean of its `vectors`. The tower has layers of `widths`, with ReLU between them.
    """
    width, out = vectors.shape[1], np.empty((len(bounds) - 1) // fields)
    longest = max(fields * dim, widths.max() if len(widths) else 0)
    values, spare = np.empty(longest + 1, np.float32), np.empty(longest + 1, np.float32)
    for example in range(len(out)):
        linear, pairs = float32(0), splat(0.0)
        for column in range(0, dim, LANES):
            summed = splat(0.0)
            for field in range(fields):
                first, last = bounds[example * fields + field], bounds[example * fields + field + 1]
                mean, even = splat(0.0), splat(1 / max(last - first, 1))
                for item in range(first, last):
                    mean = mean + even * load(vectors, item * width + column, dim - column)
                store(values, field * dim + column, dim - column, mean)
                summed, pairs = summed + mean, pairs + summed * mean
        for field in range(example * fields, (example + 1) * fields if width > dim else 0):
            for item in range(bounds[field], bounds[field + 1]):
                linear += vectors[item, dim] / float32(bounds[field + 1] - bounds[field])
        at, inputs = 0, fields * dim
        for layer in range(len(widths)):
            _layer(weights, at, inputs, values, spare[: widths[layer]])
            at, inputs = at + (inputs + 1) * widths[layer], widths[layer]
            for unit in range(inputs):
                values[unit] = spare[unit] if layer == len(widths) - 1 else max(spare[unit], 0)
        tower = values[0] if len(widths) else float32(0)
        logit = terms[0] + terms[1] * linear + terms[2] * total(pairs) + terms[3] * tower
        out[example] = 1 / (1 + np.exp(-logit))
    return out
