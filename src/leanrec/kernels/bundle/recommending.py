"""The bundle of a retriever: `runtime.retriever` and `runtime.recommender`, for one asker."""

from typing import NamedTuple

import numpy as np
from numba import float32, int64

from leanrec.kernels.bundle.cells import CELL, INTEGER, LIST, NOTHING, REFUSED, TEXT, Reader, key_of
from leanrec.kernels.bundle.rows import (
    BAD_ARGUMENT,
    BAD_VALUE,
    OK,
    PAST_LIMIT,
    TOO_LITTLE_MEMORY,
    UNKNOWN_ITEM,
    Costs,
    fail,
    fault_of,
    fitting,
    read_rows,
    scratch_at,
    slot_of,
)
from leanrec.kernels.bundle.scoring import check_rows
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
from leanrec.kernels.compiler.scratch import array_at, flat, take
from leanrec.kernels.compiler.simd import LANES, store
from leanrec.kernels.forward.bags import pool_rows
from leanrec.kernels.forward.items import encode_some, load_items, round_queries, store_items
from leanrec.kernels.forward.layers import Layers
from leanrec.kernels.forward.link import predict_into
from leanrec.kernels.forward.top_k import Heaps, Queries, Tiles, Wanted, select_one, tile_scores
from leanrec.kernels.forward.unit import store_unit
from leanrec.kernels.forward.views import Sequences, pool_some
from leanrec.kernels.ids.find import IndexTables, row_of
from leanrec.kernels.ids.hashing import AS_WRITTEN, text_key

ID_END = 255
"""It follows each item's text, and is no part of UTF-8."""
MOST_CHOICES = 2**24
"""Of the candidates in a request, and of the items that it excludes."""
_RESULT = np.dtype([("kind", "i4"), ("size", "u4"), ("value", "i8"), ("score", "f8")])
_SUBJECT, _HISTORY, _CANDIDATES, _EXCLUDE = range(4)  # the cells of a request
_USER, _ITEM = range(2)  # the columns
_OWN, _POPULAR, _NO_BIAS = range(3)  # the lines of the biases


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
def _counting(scratch: np.ndarray, count: int) -> np.ndarray:
    numbers = take(scratch, count, np.int32)
    for at in range(count):
        numbers[at] = at
    return numbers


@serial
def _bounds(scratch: np.ndarray, end: int) -> np.ndarray:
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
    pool_rows(matrix, _counting(scratch, count), _bounds(scratch, count), no_weights, out)
    scratch[0] = mark


@serial
def _item_rows(scratch: np.ndarray, model: Retriever, first: int, count: int) -> np.ndarray:
    """`runtime.retriever.ItemRows`"""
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
            model.biases[_OWN, item] = weighted + rows[at, dim]
            model.biases[_POPULAR, item] = popular[item]
            model.biases[_NO_BIAS, item] = 0
        store_items(units, first, model.tiles)
    return OK


@serial
def _item_number(items: Items, key: int) -> int:
    """-1 if it is not listed."""
    return int64(items.slots[slot_of(items.slots, len(items.slots), items.keys, key)]) - 1


@inline
def _sort(values: np.ndarray) -> None:
    """Shell's method, which takes little code."""
    gap = len(values)
    while gap > 1:
        gap = gap // 3 + 1
        for at in range(gap, len(values)):
            value = values[at]
            while at >= gap and values[at - gap] > value:
                values[at] = values[at - gap]
                at -= gap
            values[at] = value


@inline
def _keep_read(model: Retriever, history: np.ndarray) -> tuple[int, int]:
    """Turn keys into the numbers of the items that the encoder reads, and give their bounds."""
    count = 0
    for key in history:
        history[count] = _item_number(model.items, key)
        count += history[count] >= 0
    if model.encoder.latest:
        return max(count - model.encoder.latest, 0), count
    _sort(history[:count])
    kept = 0
    for at in range(count):
        history[kept] = history[at]
        kept += model.encoder.repeats != 0 or kept == 0 or history[kept - 1] != history[at]
    return 0, kept


@serial
def _as_query(scratch: np.ndarray, model: Retriever, vector: np.ndarray, line: int) -> Queries:
    pairs = model.tiles.codes.shape[1]
    codes = take(scratch, (1, 2 * pairs), np.int16)
    codes[0, 2 * pairs - 1] = 0
    scales = take(scratch, 1, np.float32)
    round_queries(vector, codes, scales)
    lines = take(scratch, 1, np.int64)
    lines[0] = line
    words = array_at(int64(codes.ctypes.data), (1, pairs), np.int32)
    return Queries(words, scales, lines, model.biases)


@serial
def _fill_query(
    scratch: np.ndarray, model: Retriever, user: int, history: np.ndarray, out: np.ndarray
) -> int:
    """The vector of a history's keys, or else of a user. Gives its line of the biases."""
    encoder = model.encoder
    first, last = _keep_read(model, history)
    count = last - first
    if count:
        vectors = take(scratch, (count, encoder.dim), np.float32)
        load_items(model.tiles, history[first:last], vectors)
        bounds = _bounds(scratch, count)
        sequences = Sequences(_counting(scratch, count), bounds, _bounds(scratch, 1), bounds[1:])
        views = take(scratch, (1, len(encoder.decays) * encoder.dim), np.float32)
        state = take(scratch, views.size, np.float32)
        scales = take(scratch, (1, len(encoder.decays)), np.float32)
        pool_some(0, 1, state, vectors, sequences, encoder.decays, views, scales)
        encode_some(scratch, encoder.layers, encoder.scale, views, out)
        return _OWN
    row = row_of(model.user_keys, 0, user) if model.users.kind != NO_TABLE else 0
    if row:
        read_table(scratch, model.users, _bounds(scratch, row)[1:], out)
        return _OWN
    flat(out).fill(0)
    return _POPULAR


@serial
def predict(
    model: Retriever,
    cells_at: int,
    rows: int,
    out_at: int,
    memory_at: int,
    room: int,
    error_at: int,
) -> int:
    """`leanrec_predict`, for rows of a user, an item and a history."""
    cells = array_at(cells_at, (rows, len(model.reader.columns)), CELL)
    out = array_at(out_at, rows, np.float64)
    code = check_rows(cells_at, rows, out_at, memory_at, error_at)
    for row in range(rows if code == OK else 0):
        code, _, items = fitting(model.reader, model.costs, cells[: row + 1], row, room, error_at)
        if code != OK:
            break
        scratch = scratch_at(memory_at, room)
        code, keys, ends, _ = read_rows(scratch, model.reader, cells, row, 1, items, error_at)
        if code != OK:
            break
        item = _item_number(model.items, keys[_ITEM])
        lanes = take(scratch, LANES, np.float32)
        lanes[0] = model.unlisted_score
        if item >= 0:
            vector = take(scratch, (1, model.encoder.dim), np.float32)
            line = _fill_query(scratch, model, keys[_USER], keys[ends[2] : ends[3]], vector)
            query = _as_query(scratch, model, vector, line)
            store(lanes, 0, LANES, tile_scores(model.tiles, query, 0, item // LANES))
            lanes[0] = lanes[item % LANES]
        predict_into(model.links, lanes[:1], out[row:])
    return code


@serial
def _listed(request: np.ndarray, part: int) -> np.ndarray:
    """The cells of a part of a request. Any cell but a list is one item."""
    cell = request[part]
    if cell["kind"] == LIST:
        return array_at(cell["value"], cell["size"], CELL)
    return request[part : part + (cell["kind"] != NOTHING)]


@serial
def _key(reader: Reader, column: int, cell: np.void) -> int:
    return key_of(reader, reader.columns[column], cell)


@inline
def _write_results(items: Items, heaps: Heaps, out: np.ndarray) -> int:
    count = 0
    while count < heaps.size and heaps.items[count] >= 0:
        item = heaps.items[count]
        result = out[count]
        start = items.starts[item]
        size = result["size"] = items.starts[item + 1] - start - 1
        result["kind"] = TEXT if size else INTEGER
        result["value"] = int64(items.text.ctypes.data) + start if size else items.keys[item]
        result["score"] = heaps.scores[count]
        count += 1
    return count


@serial
def _best(
    scratch: np.ndarray, model: Retriever, query: Queries, allowed: np.ndarray, out: np.ndarray
) -> int:
    """Fill `out` as far as there are items. Gives how far that is."""
    scores = take(scratch, len(out), np.float32)
    items = take(scratch, len(out), np.int64)
    scores.fill(-np.inf)
    items.fill(-1)
    nothing = _bounds(scratch, 0)
    wanted = Wanted(allowed, nothing[:0], nothing, scores[:0], nothing)
    heaps = Heaps(scores, items, nothing[:0], len(out), take(scratch, LANES, np.float32))
    select_one(model.tiles, query, wanted, heaps, 0, 0, len(model.tiles.codes))
    return _write_results(model.items, heaps, out)


@inline
def _check_request(model: Retriever, request: np.ndarray, k: int, room: int, error_at: int) -> int:
    for part in (_HISTORY, _CANDIDATES, _EXCLUDE):
        cell = request[part]
        most = model.costs.most_items if part == _HISTORY else MOST_CHOICES
        if cell["kind"] == LIST and cell["size"] > most:
            return fail(error_at, PAST_LIMIT, -1, part)
        if cell["kind"] == LIST and cell["size"] and not cell["value"]:
            return fail(error_at, BAD_VALUE, -1, part)
    items = k + request[_HISTORY]["size"] * (request[_HISTORY]["kind"] == LIST)
    needed = model.costs.fixed + model.costs.row + items * model.costs.item
    return fail(error_at, OK if room >= needed else TOO_LITTLE_MEMORY, -1, -1)


@serial
def rank(
    model: Retriever,
    similar: int,
    request_at: int,
    k: int,
    out_at: int,
    found_at: int,
    memory_at: int,
    room: int,
    error_at: int,
) -> int:
    """`leanrec_recommend`, or `leanrec_similar`."""
    if 0 in (request_at, k, out_at, found_at, memory_at):
        return fail(error_at, BAD_ARGUMENT, -1, -1)
    found = array_at(found_at, 1, np.int32)
    found[0] = 0
    count = len(model.items.keys)
    k = k if 0 < k < count else count
    request = array_at(request_at, 4, CELL)
    code = _check_request(model, request, k, room, error_at)
    if code != OK:
        return code
    scratch = scratch_at(memory_at, room)
    subject = _key(model.reader, _ITEM if similar else _USER, request[_SUBJECT])
    if subject == REFUSED:
        return fail(error_at, fault_of(request[_SUBJECT]), -1, _SUBJECT)
    history = take(scratch, len(_listed(request, _HISTORY)), np.int64)
    allowed = take(scratch, model.biases.shape[1], np.bool_)
    allowed.fill(request[_CANDIDATES]["kind"] == NOTHING)
    for part in (_CANDIDATES, _EXCLUDE, _HISTORY):
        cells = _listed(request, part)
        for at in range(len(cells)):
            key = _key(model.reader, _ITEM, cells[at])
            if key == REFUSED:
                return fail(error_at, fault_of(cells[at]), at, part)
            if part == _HISTORY:
                history[at] = key
            item = _item_number(model.items, key)
            if item >= 0 and not (part == _HISTORY and model.encoder.repeats):
                allowed[item] = part == _CANDIDATES
    vector = take(scratch, (1, model.encoder.dim), np.float32)
    line = _NO_BIAS
    item = _item_number(model.items, subject)
    if not similar:
        line = _fill_query(scratch, model, subject, history, vector)
    elif item >= 0:
        load_items(model.tiles, _bounds(scratch, item)[1:], vector)
        allowed[item] = False
    else:
        return fail(error_at, UNKNOWN_ITEM, -1, _SUBJECT)
    query = _as_query(scratch, model, vector, line)
    found[0] = _best(scratch, model, query, allowed, array_at(out_at, k, _RESULT))
    return OK
