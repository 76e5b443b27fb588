"""Scoring a few rows on the calling thread, where a call into PyTorch costs more than the work."""

import numpy as np

from leanrec.kernels.compiler.jit import serial
from leanrec.kernels.forward.bags import pool_rows
from leanrec.kernels.forward.head import some_logits
from leanrec.kernels.ids.buckets import bucket_key
from leanrec.kernels.ids.distinct import number_distinct
from leanrec.kernels.ids.find import row_of
from leanrec.kernels.ids.hashing import MISSING, cross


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
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows of the table that are read, each ID's place among them, and fields' bounds.

    The IDs come example after example, and field after field.

    A line of `fields` is a vocabulary, a counter or -1, and a range of `sources`. A source is an
    ID column or -1, a numeric column, a part, and a range of `edges`. `unseen[0]` counts each
    field's IDs that have no row, and `unseen[1]` all that are not missing.
    """
    id_columns = (len(ends) - 1) // size
    numeric_columns = len(numbers) // size
    rows = np.empty(len(keys) + size * len(fields), np.int64)
    bounds = np.zeros(size * len(fields) + 1, np.int64)
    done = 0
    for example in range(size):
        for field in range(len(fields)):
            vocab, counter, first, last = fields[field]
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
                rows[done] = row_of(index, vocab, key)
                if key != MISSING:
                    unseen[0, field] += rows[done] < index[2][2 * vocab]["first_row"]
                    unseen[1, field] += 1
                done += 1
            bounds[example * len(fields) + field + 1] = done
    found, places = np.empty(done, np.int64), np.empty(done, np.int32)
    return found[: number_distinct(rows[:done], np.int64(-1), found, places)], places, bounds


@serial
def few_logits(
    vectors: np.ndarray,
    places: np.ndarray,
    bounds: np.ndarray,
    size: int,
    dim: int,
    terms: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """The logits of `size` examples, from the vectors of the rows that `table_rows` gave."""
    fields = (len(bounds) - 1) // size
    first = len(vectors)
    matrix = np.empty((first + size * fields, vectors.shape[1]), np.float32)
    matrix.reshape(-1)[: vectors.size] = vectors.reshape(-1)
    index = np.empty((fields, size), np.int32)
    pooled = False
    for example in range(size):
        for field in range(fields):
            at = example * fields + field
            single = bounds[at + 1] - bounds[at] == 1
            index[field, example] = places[bounds[at]] if single else first + at
            pooled |= not single
    if pooled:
        pool_rows(vectors, places, bounds, np.empty(0, np.float32), matrix[first:])
    out = np.empty(size, np.float32)
    some_logits(matrix, index, dim, terms, widths, weights, 0, out)
    return out
