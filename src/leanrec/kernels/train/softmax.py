"""The gradient of the sampled softmax, whose negatives all the queries of a batch share.

The negatives are the first rows of the batch's table, and a matrix product has scored them. Each
target competes with their summed weight, so one pass over them serves all of a query's targets. The
user's own items are not negatives: a mask gathers them as the walk along the sequence goes.
"""

from typing import NamedTuple

import numpy as np
from numba import float32

from leanrec.kernels.compiler.jit import aligned, threaded
from leanrec.kernels.compiler.simd import LANES, add, exp, load, splat, store, total
from leanrec.kernels.forward.unit import dot
from leanrec.kernels.forward.views import Sequences, fetch_ahead, own_sequences


class Targets(NamedTuple):
    """Query `q` is to predict the events from `Sequences.ends[q]` up to `ends[q]`."""

    ends: np.ndarray
    weights: np.ndarray  # of each event
    priors: np.ndarray  # what is added to each event's score
    periods: np.ndarray  # each query's line of `negative_priors`
    negative_priors: np.ndarray  # [periods, negatives], less the log of the chance to be drawn
    repeats: bool  # whether earlier items may come again, and so count as negatives


@threaded
def softmax_grads(
    task: int,
    tasks: int,
    queries: np.ndarray,
    vectors: np.ndarray,
    biases: np.ndarray,
    sequences: Sequences,
    targets: Targets,
    products: np.ndarray,
    query_grads: np.ndarray,
    vector_grads: np.ndarray,
    bias_grads: np.ndarray,
) -> None:
    """Turn the negatives' `products` with the queries into their gradients.

    The targets' part fills `query_grads`, and is added to `vector_grads[task]`. All of the biases'
    is added to `bias_grads[task]`.
    """
    dim = vectors.shape[1]
    negatives = products.shape[1]
    rows = sequences.rows
    allowed = aligned(negatives + LANES)
    odds = aligned(negatives + LANES)
    own_vectors = vector_grads[task]
    own_biases = bias_grads[task]
    first, last = own_sequences(task, tasks, sequences)
    for sequence in range(first, last):
        allowed[:] = 1
        masked = sequences.bounds[sequence]
        for query in range(sequences.queries[sequence], sequences.queries[sequence + 1]):
            start = sequences.ends[query]
            stop = targets.ends[query]
            for event in range(start if targets.repeats else masked, stop):
                allowed[min(rows[event], negatives)] = 0
            masked = stop

            # Scores are taken from that of the first target, which keeps `exp` in its range.
            at = query * dim
            row = rows[start]
            origin = dot(queries, at, vectors, row * dim, dim) + biases[row] + targets.priors[start]
            line = targets.periods[query] * negatives
            summed = splat(0.0)
            for column in range(0, negatives, LANES):
                rest = negatives - column
                score = load(products, query * negatives + column, rest) - splat(origin)
                score = score + load(biases, column, rest)
                score = score + load(targets.negative_priors, line + column, rest)
                part = exp(score) * load(allowed, column, rest)
                store(odds, column, LANES, part)
                summed = summed + part
            rivals = total(summed)

            query_grads[query] = 0
            share = float32(0)
            for event in range(start, stop):
                fetch_ahead(vectors, rows, event)
                row = rows[event]
                own = float32(1)
                if event > start:
                    product = dot(queries, at, vectors, row * dim, dim)
                    gap = product + biases[row] + targets.priors[event] - origin
                    own = np.exp(min(max(gap, float32(-60)), float32(20)))
                per_rival = targets.weights[event] / (rivals + own)
                share += per_rival
                own_biases[row] -= per_rival * rivals
                grad = splat(-per_rival * rivals)
                for column in range(0, dim, LANES):
                    rest = dim - column
                    place = row * dim + column
                    add(query_grads, at + column, rest, grad * load(vectors, place, rest))
                    add(own_vectors, place, rest, grad * load(queries, at + column, rest))

            for column in range(0, negatives, LANES):
                grad = splat(share) * load(odds, column, LANES)
                store(products, query * negatives + column, negatives - column, grad)
                add(own_biases, column, negatives - column, grad)
            if targets.repeats:
                for event in range(start, stop):
                    allowed[min(rows[event], negatives)] = 1
