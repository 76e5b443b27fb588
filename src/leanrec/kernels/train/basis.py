"""Rows that are partly a weighted sum of shared vectors, for a table in training.

Neighbouring buckets of a number share vectors, and so do keys with the same side columns. What one
row learns then reaches the others. No two vocabularies share one, so threads never meet.
"""

from typing import NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import inline
from leanrec.kernels.compiler.simd import LANES, add, load, splat, store


class Basis(NamedTuple):
    """Row `r` of vocabulary `v` is `own[v] * table[r]`, plus the terms of list `r + shifts[v]`.

    A term is `weights[at] * vectors[sources[at]]`. A vocabulary whose `own` is 0 has no basis.
    """

    own: np.ndarray = np.empty(0, np.float32)
    shifts: np.ndarray = np.empty(0, np.int64)
    offsets: np.ndarray = np.empty(0, np.int64)
    sources: np.ndarray = np.empty(0, np.int32)
    weights: np.ndarray = np.empty(0, np.float32)
    vectors: np.ndarray = np.empty((0, 0), np.float32)
    grads: np.ndarray = np.empty((0, 0), np.float32)
    """Those of the `vectors`."""


@inline
def has_basis(basis: Basis, vocab: int) -> bool:
    return len(basis.own) > 0 and basis.own[vocab] > 0


@inline
def add_basis(
    basis: Basis, vocab: int, rows: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """From the table's `values` for `rows` to their vectors."""
    width = out.shape[1]
    for column in range(0, width, LANES):
        left = width - column
        for at in range(len(rows)):
            place = rows[at] + basis.shifts[vocab]
            summed = splat(basis.own[vocab]) * load(values, at * width + column, left)
            for term in range(basis.offsets[place], basis.offsets[place + 1]):
                shared = load(basis.vectors, basis.sources[term] * width + column, left)
                summed = summed + splat(basis.weights[term]) * shared
            store(out, at * width + column, left, summed)


@inline
def basis_grads(basis: Basis, vocab: int, rows: np.ndarray, grads: np.ndarray) -> None:
    """Add to the shared vectors' gradients, and turn the rows' `grads` into the table's."""
    width = grads.shape[1]
    for column in range(0, width, LANES):
        left = width - column
        for at in range(len(rows)):
            place = rows[at] + basis.shifts[vocab]
            grad = load(grads, at * width + column, left)
            for term in range(basis.offsets[place], basis.offsets[place + 1]):
                to = basis.sources[term] * width + column
                add(basis.grads, to, left, splat(basis.weights[term]) * grad)
            store(grads, at * width + column, left, splat(basis.own[vocab]) * grad)
