"""The calls of a retriever's bundle: `runtime.recommending`, for one asker."""

import numpy as np
from numba import int64

from leanrec.kernels.bundle.cells import CELL, INTEGER, LIST, NOTHING, REFUSED, TEXT, Reader, key_of
from leanrec.kernels.bundle.retriever import (
    NO_BIAS,
    OWN,
    POPULAR,
    Items,
    Retriever,
    counting,
    item_number,
    zero_and,
)
from leanrec.kernels.bundle.rows import (
    BAD_ARGUMENT,
    BAD_VALUE,
    OK,
    PAST_LIMIT,
    TOO_LITTLE_MEMORY,
    UNKNOWN_ITEM,
    check_rows,
    fail,
    fault_of,
    fitting,
    read_rows,
    scratch_at,
)
from leanrec.kernels.bundle.vectors import (
    NO_TABLE,
    read_table,
)
from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import array_at, flat, take
from leanrec.kernels.compiler.simd import LANES, store
from leanrec.kernels.forward.items import encode_some, load_items, round_queries
from leanrec.kernels.forward.link import predict_into
from leanrec.kernels.forward.top_k import Heaps, Queries, Wanted, select_one, tile_scores
from leanrec.kernels.forward.views import Sequences, pool_some
from leanrec.kernels.ids.find import row_of

MOST_CHOICES = 2**24
"""Of the candidates in a request, and of the items that it excludes."""
_RESULT = np.dtype([("kind", "i4"), ("size", "u4"), ("value", "i8"), ("score", "f8")])
_SUBJECT, _HISTORY, _CANDIDATES, _EXCLUDE = range(4)  # the cells of a request
_USER, _ITEM = range(2)  # the columns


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
        history[count] = item_number(model.items, key)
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
        bounds = zero_and(scratch, count)
        sequences = Sequences(counting(scratch, count), bounds, zero_and(scratch, 1), bounds[1:])
        views = take(scratch, (1, len(encoder.decays) * encoder.dim), np.float32)
        state = take(scratch, views.size, np.float32)
        scales = take(scratch, (1, len(encoder.decays)), np.float32)
        pool_some(0, 1, state, vectors, sequences, encoder.decays, views, scales)
        encode_some(scratch, encoder.layers, encoder.scale, views, out)
        return OWN
    row = row_of(model.user_keys, 0, user) if model.users.kind != NO_TABLE else 0
    if row:
        read_table(scratch, model.users, zero_and(scratch, row)[1:], out)
        return OWN
    flat(out).fill(0)
    return POPULAR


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
        item = item_number(model.items, keys[_ITEM])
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
    nothing = zero_and(scratch, 0)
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
            item = item_number(model.items, key)
            if item >= 0 and not (part == _HISTORY and model.encoder.repeats):
                allowed[item] = part == _CANDIDATES
    vector = take(scratch, (1, model.encoder.dim), np.float32)
    line = NO_BIAS
    item = item_number(model.items, subject)
    if not similar:
        line = _fill_query(scratch, model, subject, history, vector)
    elif item >= 0:
        load_items(model.tiles, zero_and(scratch, item)[1:], vector)
        allowed[item] = False
    else:
        return fail(error_at, UNKNOWN_ITEM, -1, _SUBJECT)
    query = _as_query(scratch, model, vector, line)
    found[0] = _best(scratch, model, query, allowed, array_at(out_at, k, _RESULT))
    return OK
