"""Scoring a few rows on the calling thread, where each call from Python costs more than the work.

So there are only two calls, with the table's look-up between them. The first takes the cells' keys
all the way to distinct rows of the table. The second takes their vectors to raw outputs.
"""

from typing import NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.forward.bags import pool_rows
from leanrec.kernels.forward.head import Head, score_some
from leanrec.kernels.ids.buckets import bucket_key
from leanrec.kernels.ids.distinct import number_distinct
from leanrec.kernels.ids.find import IndexTables, row_of
from leanrec.kernels.ids.hashing import MISSING, cross

FIELD = np.dtype([(name, np.int64) for name in ("vocab", "counter", "first_source", "end_source")])
"""A field's vocabulary, its counter or -1, and the range of the sources whose keys it crosses."""
SOURCE = np.dtype(
    [(name, np.int64) for name in ("ids", "numbers", "part", "first_edge", "end_edge")]
    + [(name, np.float64) for name in ("least", "most")]
)
"""A place among the columns of IDs or, if that is -1, among those of numbers.

A column of numbers has its buckets, and the range that it had in training.
"""


class FieldPlan(NamedTuple):
    """How a row's cells become the keys of the fields."""

    fields: np.ndarray
    sources: np.ndarray
    edges: np.ndarray
    levels: np.ndarray
    """The level of each row of the counters' index."""


@inline
def field_key(
    plan: FieldPlan, field: np.void, keys: np.ndarray, cells: np.ndarray, numbers: np.ndarray
) -> int:
    """`cells` says where each of the example's ID cells starts in `keys`."""
    key = 0
    for at in range(field["first_source"], field["end_source"]):
        source = plan.sources[at]
        if source["ids"] >= 0:
            own = keys[cells[source["ids"]]]
        else:
            edges = plan.edges[source["first_edge"] : source["end_edge"]]
            own = bucket_key(numbers[source["numbers"]], edges, source["part"])
        key = own if at == field["first_source"] else cross(key, own)
    return key


@serial
def table_rows(
    keys: np.ndarray,
    ends: np.ndarray,
    numbers: np.ndarray,
    size: int,
    plan: FieldPlan,
    index: IndexTables,
    counters: IndexTables,
    unseen_rows: np.ndarray,
    unseen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows of the table that are read, each ID's place among them, and fields' bounds.

    The IDs come example after example, and field after field. `unseen[0]` counts each field's IDs
    that have no row, or its numbers out of range, and `unseen[1]` all that are not missing.
    """
    id_columns = (len(ends) - 1) // size
    numeric_columns = len(numbers) // size
    rows = np.empty(len(keys) + size * len(plan.fields), np.int64)
    bounds = np.zeros(size * len(plan.fields) + 1, np.int64)
    done = 0
    for example in range(size):
        cells = ends[example * id_columns :]
        own_numbers = numbers[example * numeric_columns :]
        for at in range(len(plan.fields)):
            field = plan.fields[at]
            source = plan.sources[field["first_source"]]
            column = source["ids"]
            for item in range(cells[column + 1] - cells[column] if column >= 0 else 1):
                key = field_key(plan, field, keys[item:], cells, own_numbers)
                if field["counter"] >= 0:
                    key = plan.levels[row_of(counters, field["counter"], key)]
                rows[done] = row_of(index, field["vocab"], key)
                if (
                    key != MISSING
                    and column < 0
                    and field["end_source"] == field["first_source"] + 1
                ):
                    number = own_numbers[source["numbers"]]
                    unseen[0, at] += not source["least"] <= number <= source["most"]
                elif key != MISSING:
                    unseen[0, at] += rows[done] == unseen_rows[field["vocab"]]
                unseen[1, at] += key != MISSING
                done += 1
            bounds[example * len(plan.fields) + at + 1] = done
    found = np.empty(done, np.int64)
    places = np.empty(done, np.int32)
    count = number_distinct(rows[:done], np.int64(-1), found, places)
    return found[:count], places, bounds


@serial
def score_rows(
    vectors: np.ndarray, places: np.ndarray, bounds: np.ndarray, size: int, head: Head
) -> np.ndarray:
    """The raw outputs of `size` examples, from the vectors of the rows that `table_rows` gave."""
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
    out = np.empty((size, len(head.terms)), np.float32)
    score_some(None, matrix, index, np.empty((0, 0), np.float32), head, 0, out)
    return out
