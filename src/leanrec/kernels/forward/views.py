"""Views of a history: sums of its items' vectors, each of which forgets at its own rate.

View `k` is the recurrence `state = decays[k] * state + vector`, scaled to unit length where a query
asks for it. A decay of 0 gives the last item, and one of 1 the whole history as a set. So one walk
along a sequence serves every query in it, and no history is ever copied.
"""

from typing import NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import aligned, inline, serial, threaded
from leanrec.kernels.compiler.simd import LANES, load, multiply_add, prefetch, splat, store
from leanrec.kernels.forward.unit import store_unit


class Sequences(NamedTuple):
    """Sequences of rows, and the places in them at which queries are made."""

    rows: np.ndarray  # int32: all the sequences, end to end
    bounds: np.ndarray  # where each sequence starts in `rows`
    queries: np.ndarray  # where each sequence's queries start in `ends`
    ends: np.ndarray  # a query reads its sequence up to here. These rise.


@inline
def own_sequences(task: int, tasks: int, sequences: Sequences) -> tuple[int, int]:
    """The sequences that fall to one thread. Each thread gets about as many queries and rows."""
    count = len(sequences.bounds) - 1
    work = sequences.bounds[count] + 8 * sequences.queries[count] + count
    first = 0
    last = 0
    for at in range(count):
        done = (sequences.bounds[at] + 8 * sequences.queries[at] + at) * tasks
        first += done < work * task
        last += done < work * (task + 1)
    return first, last


@inline
def fetch_ahead(matrix: np.ndarray, rows: np.ndarray, event: int) -> None:
    """Start fetching the row that will be read a few events from now."""
    start = rows[min(event + 6, len(rows) - 1)] * matrix.shape[1]
    for column in range(0, matrix.shape[1], LANES):
        prefetch(matrix, start + column)


@serial
def pool_some(
    first: int,
    last: int,
    state: np.ndarray,
    vectors: np.ndarray,
    sequences: Sequences,
    decays: np.ndarray,
    out: np.ndarray,
    scales: np.ndarray,
) -> None:
    """`pool_views` for the sequences `first:last`. `state` has room for one query's views."""
    dim = vectors.shape[1]
    views = len(decays)
    for sequence in range(first, last):
        state[:] = 0
        event = sequences.bounds[sequence]
        for query in range(sequences.queries[sequence], sequences.queries[sequence + 1]):
            while event < sequences.ends[query]:
                fetch_ahead(vectors, sequences.rows, event)
                row = sequences.rows[event]
                for column in range(0, dim, LANES):
                    rest = dim - column
                    value = load(vectors, row * dim + column, rest)
                    for view in range(views):
                        at = view * dim + column
                        before = load(state, at, rest)
                        store(state, at, rest, multiply_add(splat(decays[view]), before, value))
                event += 1
            for view in range(views):
                to = (query * views + view) * dim
                scales[query, view] = store_unit(state, view * dim, dim, out, to)


@threaded
def pool_views(
    task: int,
    tasks: int,
    vectors: np.ndarray,
    sequences: Sequences,
    decays: np.ndarray,
    out: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Fill `out`, `[queries, views, dim]`, and `scales` with what made each view a unit one."""
    state = aligned(len(decays) * vectors.shape[1] + LANES)
    first, last = own_sequences(task, tasks, sequences)
    pool_some(first, last, state, vectors, sequences, decays, out, scales)
