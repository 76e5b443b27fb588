"""The bundle of a model that was trained on labels: `runtime.kernel_engine`, from raw cells."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from leanrec.kernels.bundle.cells import CELL, IDS, LISTS, NUMBERS, TIMES, Reader
from leanrec.kernels.bundle.rows import (
    OK,
    Costs,
    check_rows,
    fitting,
    read_rows,
    scratch_at,
    slot_of,
)
from leanrec.kernels.bundle.vectors import (
    Embedding,
    decode_some,
    has_row,
    is_deep,
    prepare_table,
    read_table,
)
from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.scratch import array_at, flat, take
from leanrec.kernels.forward.bags import pool_rows
from leanrec.kernels.forward.head import Head, score_some
from leanrec.kernels.forward.joins import JoinPlan, join_cells
from leanrec.kernels.forward.link import predict_into
from leanrec.kernels.forward.plain_rows import FieldPlan, field_key
from leanrec.kernels.ids.buckets import position
from leanrec.kernels.ids.find import IndexTables, row_of, with_salt


class Scorer(NamedTuple):
    """A whole model. A part that it lacks has empty arrays."""

    reader: Reader
    costs: Costs
    joins: JoinPlan
    join_keys: IndexTables
    plan: FieldPlan
    counters: IndexTables
    list_fields: np.ndarray
    continuous: np.ndarray
    """The `plain_rows.SOURCE` of each continuous feature."""
    embedding: Embedding
    head: Head
    links: np.ndarray


@serial
def prepare(model: Scorer) -> int:
    """The last step of opening."""
    prepare_table(model.embedding.table)
    return OK


@serial
def _keep_distinct(slots: np.ndarray, ids: np.ndarray, count: int, places: np.ndarray) -> int:
    """Move the distinct ones of `count` IDs to the front, and give each ID its place there."""
    places[0] = 0
    if count < 2:
        return count
    for slot in range(uint64(2 * count)):
        slots[slot] = 0
    kept = 0
    for at in range(uint64(count)):
        slot = slot_of(slots, 2 * count, ids, ids[at])
        if not slots[slot]:
            ids[uint64(kept)] = ids[at]
            kept += 1
            slots[slot] = kept
        places[at] = slots[slot] - 1
    return kept


@inline
def _gather(
    model: Scorer,
    field: np.void,
    plain: tuple[np.ndarray, ...],
    ids: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Fill `ids` with one field's keys, and `bounds` with where each example's start."""
    keys, ends, numbers = plain
    counts = model.reader.counts
    id_columns = counts[IDS] + counts[LISTS]
    column = model.plan.sources[field["first_source"]]["ids"]
    is_column = column >= 0 and field["end_source"] == field["first_source"] + 1
    count = bounds[0] = 0
    for example in range(len(bounds) - 1):
        if is_column:
            cell = uint64(example * id_columns + column)
            for at in range(uint64(ends[cell]), uint64(ends[cell + uint64(1)])):
                ids[uint64(count)] = keys[at]
                count += 1
        else:
            own = numbers[example * (counts[NUMBERS] + counts[TIMES]) :]
            ids[uint64(count)] = field_key(
                model.plan, field, keys, ends[example * id_columns :], own
            )
            count += 1
        bounds[uint64(example + 1)] = count
    return count


@serial
def _vectors(
    scratch: np.ndarray, model: Scorer, plain: tuple[np.ndarray, ...], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `matrix` and `index` of `forward.sums`. Each distinct ID is looked up once."""
    embedding = model.embedding
    deep = is_deep(embedding)
    fields = len(model.plan.fields)
    lists = len(model.list_fields)
    items = len(plain[0]) if lists else 0
    most = items + size * fields
    index = take(scratch, (fields, size), np.int32)
    list_places = take(scratch, items + 1, np.int32)
    bounds = take(scratch, (lists + 1, size + 1), np.int64)
    ids = take(scratch, size + items, np.int64)
    slots = take(scratch, 2 * len(ids), np.int32)
    places = take(scratch, len(ids), np.int32)
    merged = take(scratch, len(ids), np.int32)
    rows = take(scratch, most, np.int64)
    tails = take(scratch, most * deep, np.int64)
    salted = take(scratch, most * deep, np.int64)
    found = decoded = listed = lists_done = 0
    for at in range(fields):
        field = model.plan.fields[at]
        vocab = field["vocab"]
        count = _gather(model, field, plain, ids, bounds[lists_done])
        distinct = _keep_distinct(slots, ids, count, places)
        for one in range(uint64(distinct)):
            if len(model.plan.levels) and field["counter"] >= 0:
                ids[one] = model.plan.levels[row_of(model.counters, field["counter"], ids[one])]
            if not deep:  # rare keys share the unseen row
                ids[one] = row_of(embedding.keys, vocab, ids[one])
        distinct = _keep_distinct(slots, ids, distinct, merged)
        if lists_done < lists and model.list_fields[lists_done] == at:
            for one in range(count):
                list_places[listed + one] = found + merged[places[one]]
            for example in range(size + 1):
                bounds[lists_done, example] += listed
            listed += count
            lists_done += 1
        else:
            for one in range(uint64(size)):
                index[uint64(at), one] = found + merged[uint64(places[one])]
        for one in range(uint64(distinct)):
            rows[uint64(found)] = row_of(embedding.keys, vocab, ids[one]) if deep else ids[one]
            if deep and not has_row(embedding, vocab, rows[found]):
                tails[decoded] = found
                salted[decoded] = with_salt(ids[one], vocab)
                decoded += 1
            found += 1

    matrix = take(scratch, (found + lists * size, embedding.width), np.float32)
    read_table(scratch, embedding.table, rows[:found], matrix)
    if deep:
        no_side = take(scratch, (decoded, 0), np.float32)
        decode_some(scratch, embedding.decoder, tails[:decoded], salted, no_side, matrix)
    for at in range(lists):
        first = found + at * size
        no_weights = take(scratch, 0, np.float32)
        pool_rows(matrix, list_places, bounds[at], no_weights, matrix[first : first + size])
        for example in range(size):
            index[model.list_fields[at], example] = first + example
    return matrix, index


@inline
def _fill_continuous(model: Scorer, numbers: np.ndarray, out: np.ndarray) -> None:
    numeric = model.reader.counts[NUMBERS] + model.reader.counts[TIMES]
    for at in range(len(model.continuous)):
        source = model.continuous[at]
        edges = model.plan.edges[source["first_edge"] : source["end_edge"]]
        for example in range(len(out)):
            out[example, at] = position(numbers[example * numeric + source["numbers"]], edges)


@serial
def predict(
    model: Scorer, cells_at: int, rows: int, out_at: int, memory_at: int, room: int, error_at: int
) -> int:
    """`leanrec_predict`"""
    outputs = len(model.head.terms)
    cells = array_at(cells_at, (rows, len(model.reader.columns)), CELL)
    code = check_rows(cells_at, rows, out_at, memory_at, error_at)
    first = 0
    while code == OK and first < rows:
        code, size, items = fitting(model.reader, model.costs, cells, first, room, error_at)
        if code != OK:
            break
        scratch = scratch_at(memory_at, room)
        code, keys, ends, numbers = read_rows(
            scratch, model.reader, cells, first, size, items, error_at
        )
        if code != OK:
            break
        if len(model.joins.codes):
            keys, ends, numbers = join_cells(
                scratch, keys, ends, numbers, size, model.joins, model.join_keys
            )
        matrix, index = _vectors(scratch, model, (keys, ends, numbers), size)
        continuous = take(scratch, (size, len(model.continuous)), np.float32)
        _fill_continuous(model, numbers, continuous)
        raw = take(scratch, (size, outputs), np.float32)
        score_some(scratch, matrix, index, continuous, model.head, 0, raw)
        out = array_at(out_at + 8 * first * outputs, size * outputs, np.float64)
        predict_into(model.links, flat(raw), out)
        first += size
    return code
