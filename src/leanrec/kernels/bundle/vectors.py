"""The vectors of a bundle's IDs, from whichever kind of table it has, or from `dhe`."""

from typing import Any, NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import take
from leanrec.kernels.forward.tables import sparse, tiers, uniform
from leanrec.kernels.forward.tables.deep_hash import Decoder, decode_keys
from leanrec.kernels.ids.find import IndexTables

NO_TABLE, TIERED, CODES, FLOATS, SPARSE_CODES, SPARSE_FLOATS = range(6)
TOGETHER = 24
"""Keys that go through a decoder at once."""


class Table(NamedTuple):
    """Any packed table. The arrays that its `kind` does not read are empty."""

    kind: int
    tiered: Any
    mask: np.ndarray
    starts: np.ndarray
    codes: np.ndarray
    floats: np.ndarray
    scale: np.ndarray


class Embedding(NamedTuple):
    """With a `decoder` that has layers, the `table` serves only the keys that have a row."""

    keys: IndexTables
    unseen_rows: np.ndarray
    table: Table
    decoder: Decoder
    width: int


@inline
def is_deep(embedding: Embedding) -> bool:
    return len(embedding.decoder.layers.shapes) > 0


@serial
def prepare_table(table: Table) -> None:
    """Work out where rows start, which no file stores."""
    if table.kind == TIERED:
        _, row_tiers, offsets, groups, _, sizes = table.tiered[:6]
        tiers.block_offsets(row_tiers, groups, sizes, offsets)
    elif table.kind >= SPARSE_CODES:
        sparse.row_starts(table.mask, table.starts)


@serial
def read_table(scratch: np.ndarray, table: Table, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the `rows`."""
    mark = scratch[0]
    if table.kind == TIERED:
        tiers.decode_rows(scratch, table.tiered, rows, out)
    elif table.kind == CODES:
        uniform.decode_rows(table.codes, table.scale, rows, out)
    elif table.kind == FLOATS:
        uniform.decode_rows(table.floats, table.scale, rows, out)
    elif table.kind == SPARSE_CODES:
        sparse.decode_rows((table.mask, table.starts, table.codes, table.scale), rows, out)
    elif table.kind == SPARSE_FLOATS:
        sparse.decode_rows((table.mask, table.starts, table.floats, table.scale), rows, out)
    scratch[0] = mark


@inline
def has_row(embedding: Embedding, vocab: int, row: int) -> bool:
    """Whether `dhe` reads this row from its table."""
    return embedding.table.kind != NO_TABLE and row != embedding.unseen_rows[vocab]


@serial
def decode_some(
    scratch: np.ndarray,
    decoder: Decoder,
    places: np.ndarray,
    salted: np.ndarray,
    side: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill these `places` of `out`. `salted` and `side` have a line for each of them."""
    for first in range(0, len(places), TOGETHER):
        mark = scratch[0]
        last = min(first + TOGETHER, len(places))
        decoded = take(scratch, (last - first, out.shape[1]), np.float32)
        decode_keys(scratch, decoder, salted[first:last], side[first:last], decoded)
        for at in range(first, last):
            for axis in range(out.shape[1]):
                out[places[at], axis] = decoded[at - first, axis]
        scratch[0] = mark
