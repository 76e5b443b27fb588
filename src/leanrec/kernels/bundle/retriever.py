"""A retriever as its bundle holds it, and making its item vectors when the bundle is opened."""

from typing import NamedTuple

import numpy as np
from numba import float32, int64

from leanrec.kernels.bundle.cells import Reader
from leanrec.kernels.bundle.rows import (
    OK,
    Costs,
    scratch_at,
    slot_of,
)
from leanrec.kernels.bundle.vectors import (
    NO_TABLE,
    TOGETHER,
    Embedding,
    Table,
    decode_some,
    has_row,
    is_deep,
    prepare_table,
    read_table,
)
from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import flat, take
from leanrec.kernels.forward.bags import pool_rows
from leanrec.kernels.forward.items import store_items
from leanrec.kernels.forward.layers import Layers
from leanrec.kernels.forward.top_k import Tiles
from leanrec.kernels.forward.unit import store_unit
from leanrec.kernels.ids.find import IndexTables, row_of
from leanrec.kernels.ids.hashing import AS_WRITTEN, text_key

ID_END = 255
"""It follows each item's text, and is no part of UTF-8."""
OWN, POPULAR, NO_BIAS = range(3)  # the lines of the biases


class Items(NamedTuple):
    """The catalogue. An integer ID has no text, and is its key."""

    text: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    """In the image, the key of the item's text has been taken from each."""
    slots: np.ndarray
    popular: np.ndarray
    features: np.ndarray
    feature_bounds: np.ndarray


class Encoder(NamedTuple):
    """`modelfile.encoder.Encoder`, and how it reads a history."""

    dim: int
    decays: np.ndarray
    layers: Layers
    scale: float
    popularity_weight: float
    latest: int
    """How many of the latest items it reads, or 0 if it reads all as a set."""
    repeats: int


class Retriever(NamedTuple):
    """A whole model. `prepare` fills the `tiles` and `biases`, with `work` for its scratch."""

    reader: Reader
    costs: Costs
    items: Items
    embedding: Embedding
    side: Table
    side_inputs: int
    """How many floats of its side features' mean an item gives to `dhe`: all, or none."""
    encoder: Encoder
    user_keys: IndexTables
    users: Table
    tiles: Tiles
    biases: np.ndarray
    unlisted_score: float
    links: np.ndarray
    work: np.ndarray


@serial
def counting(scratch: np.ndarray, count: int) -> np.ndarray:
    """`np.arange(count)`"""
    numbers = take(scratch, count, np.int32)
    for at in range(count):
        numbers[at] = at
    return numbers


@serial
def zero_and(scratch: np.ndarray, end: int) -> np.ndarray:
    """`np.array([0, end])`"""
    bounds = take(scratch, 2, np.int64)
    bounds[0] = 0
    bounds[1] = end
    return bounds


@inline
def _list_items(items: Items) -> None:
    end = 0
    for item in range(len(items.keys)):
        start = end
        while items.text[end] != ID_END:
            end += 1
        if end > start:
            items.keys[item] += text_key(items.text, start, end, AS_WRITTEN)
        end += 1
        items.starts[item + 1] = end
        items.slots[slot_of(items.slots, len(items.slots), items.keys, items.keys[item])] = item + 1


@serial
def _side_mean(scratch: np.ndarray, model: Retriever, item: int, out: np.ndarray) -> None:
    mark = scratch[0]
    items = model.items
    features = items.features[items.feature_bounds[item] : items.feature_bounds[item + 1]]
    count = len(features)
    matrix = take(scratch, (count, out.shape[1]), np.float32)
    read_table(scratch, model.side, features, matrix)
    no_weights = take(scratch, 0, np.float32)
    pool_rows(matrix, counting(scratch, count), zero_and(scratch, count), no_weights, out)
    scratch[0] = mark


@serial
def _item_rows(scratch: np.ndarray, model: Retriever, first: int, count: int) -> np.ndarray:
    """`runtime.recommending.retriever.ItemRows`"""
    embedding = model.embedding
    has_side = model.side.kind != NO_TABLE
    out = take(scratch, (count, embedding.width), np.float32)
    side = take(scratch, (count, embedding.width), np.float32)
    rows = take(scratch, count, np.int64)
    tails = take(scratch, count, np.int64)
    keys = take(scratch, count, np.int64)
    inputs = take(scratch, (count, model.side_inputs), np.float32)
    decoded = 0
    for at in range(count):
        rows[at] = row_of(embedding.keys, 0, first + at)
        if has_side:
            _side_mean(scratch, model, first + at, side[at : at + 1])
        if is_deep(embedding) and not has_row(embedding, 0, rows[at]):
            tails[decoded] = at
            keys[decoded] = first + at
            for axis in range(model.side_inputs):
                inputs[decoded, axis] = side[at, axis]
            decoded += 1
    read_table(scratch, embedding.table, rows, out)
    if is_deep(embedding):
        decode_some(scratch, embedding.decoder, tails[:decoded], keys, inputs, out)
    for at in range(count if has_side and not model.side_inputs else 0):
        for axis in range(embedding.width):
            out[at, axis] += side[at, axis]
    return out


@serial
def prepare(model: Retriever) -> int:
    """The last step of opening: list the items, and round their vectors into tiles."""
    prepare_table(model.embedding.table)
    prepare_table(model.users)
    _list_items(model.items)
    popular = model.items.popular
    dim = model.encoder.dim
    flat(model.biases).fill(-np.inf)
    for first in range(0, len(popular), TOGETHER):
        scratch = scratch_at(int64(model.work.ctypes.data), len(model.work))
        count = min(TOGETHER, len(popular) - first)
        rows = _item_rows(scratch, model, first, count)
        units = take(scratch, (count, dim), np.float32)
        for at in range(count):
            store_unit(rows, at * rows.shape[1], dim, units, at * dim)
            item = first + at
            weighted = float32(model.encoder.popularity_weight) * popular[item]
            model.biases[OWN, item] = weighted + rows[at, dim]
            model.biases[POPULAR, item] = popular[item]
            model.biases[NO_BIAS, item] = 0
        store_items(units, first, model.tiles)
    return OK


@serial
def item_number(items: Items, key: int) -> int:
    """-1 if it is not listed."""
    return int64(items.slots[slot_of(items.slots, len(items.slots), items.keys, key)]) - 1
