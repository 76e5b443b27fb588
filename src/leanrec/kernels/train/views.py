"""The gradient of `forward.views`: the same recurrence, run from the last query to the first event.

Sequences share rows, so each thread adds into its own copy of the gradient.
"""

import numpy as np

from leanrec.kernels.compiler.jit import aligned, threaded
from leanrec.kernels.compiler.simd import LANES, add, load, splat, store
from leanrec.kernels.forward.unit import dot
from leanrec.kernels.forward.views import Sequences, fetch_ahead, own_sequences


@threaded
def view_grads(
    task: int,
    tasks: int,
    sequences: Sequences,
    decays: np.ndarray,
    out: np.ndarray,
    scales: np.ndarray,
    grads: np.ndarray,
    vector_grads: np.ndarray,
) -> None:
    """From the `grads` of `out`, add to `vector_grads[task]`."""
    dim = out.shape[2]
    views = len(decays)
    state = aligned(views * dim + LANES)
    own = vector_grads[task]
    first, last = own_sequences(task, tasks, sequences)
    for sequence in range(first, last):
        state[:] = 0
        earliest = sequences.queries[sequence]
        for query in range(sequences.queries[sequence + 1] - 1, earliest - 1, -1):
            for view in range(views):
                at = (query * views + view) * dim
                along = splat(dot(out, at, grads, at, dim))  # a unit vector cannot grow
                scale = splat(scales[query, view])
                for column in range(0, dim, LANES):
                    rest = dim - column
                    across = load(grads, at + column, rest) - along * load(out, at + column, rest)
                    add(state, view * dim + column, rest, scale * across)
            start = sequences.ends[query - 1] if query > earliest else sequences.bounds[sequence]
            for event in range(sequences.ends[query] - 1, start - 1, -1):
                fetch_ahead(own, sequences.rows, max(event - 12, 0))
                row = sequences.rows[event]
                for column in range(0, dim, LANES):
                    rest = dim - column
                    grad = splat(0.0)
                    for view in range(views):
                        part = load(state, view * dim + column, rest)
                        grad = grad + part
                        store(state, view * dim + column, rest, splat(decays[view]) * part)
                    add(own, row * dim + column, rest, grad)
