"""The exact best items of each query, in one pass over a table of int8.

The table is in tiles of LANES items, so a tile's scores fill one vector and never reach memory.
Several queries share each load. A score is compared with the worst of its query's heap, and only
the few that beat it are looked at one by one. Products are integers, so a score is the same in any
batch. A tie goes to the earlier item.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import inline, serial, share, threaded
from leanrec.kernels.compiler.pairs import above, add_pairs, as_floats, load_pairs
from leanrec.kernels.compiler.simd import LANES, load, ones, prefetch, splat, store

_GROUP = 6  # queries, whose sums fit in the registers
_AHEAD = 4096  # bytes


class Tiles(NamedTuple):
    """Item `i` is `codes[i // LANES, :, i % LANES].ravel() * scales[i]`."""

    codes: np.ndarray  # int8 [tiles, dim / 2, LANES, 2]
    scales: np.ndarray


class Queries(NamedTuple):
    """Query `q` scores an item as `scales[q] * words[q] . item + biases[lines[q], item]`."""

    words: np.ndarray  # int32 [queries, dim / 2], each two int16
    scales: np.ndarray
    lines: np.ndarray
    biases: np.ndarray  # as many columns as the tiles hold. Those past the last item are -inf.


class Wanted(NamedTuple):
    """Which items may be given, and which scores are to be placed among all the items'."""

    allowed: np.ndarray  # a flag for each item, or empty for all
    seen: np.ndarray  # each query's items to leave out, sorted
    seen_bounds: np.ndarray
    marks: np.ndarray  # each query's scores to place
    mark_bounds: np.ndarray


class Found(NamedTuple):
    """One line for each part of the table. Heaps start as -inf, and end with the best first."""

    scores: np.ndarray  # [parts, queries, k]
    items: np.ndarray
    leads: np.ndarray  # [parts, marks]: the items that score less, less those that score more


@inline
def _scores(tiles: Tiles, queries: Queries, query: int, tile: int, sums: Any) -> Any:
    scale = load(tiles.scales, tile * LANES, LANES) * splat(queries.scales[query])
    line = queries.lines[query] * queries.biases.shape[1]
    return as_floats(sums) * scale + load(queries.biases, line + tile * LANES, LANES)


@inline
def tile_scores(tiles: Tiles, queries: Queries, query: int, tile: int) -> Any:
    """One query's scores of the items of a tile, as a vector."""
    pairs = tiles.codes.shape[1]
    sums = splat(0.0)
    for pair in range(pairs):
        at = (tile * pairs + pair) * 2 * LANES
        prefetch(tiles.codes, at + _AHEAD)
        word = queries.words[uint64(query), uint64(pair)]
        sums = add_pairs(sums, load_pairs(tiles.codes, at), word)
    return _scores(tiles, queries, query, tile, sums)


@inline
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return (score < other_score) | ((score == other_score) & (item > other_item))


@inline
def _replace_worst(
    scores: np.ndarray, items: np.ndarray, start: int, size: int, score: float, item: int
) -> None:
    """The heap is `size` entries from `start`, with the worst first."""
    at = uint64(start)
    end = uint64(start + size)
    while True:
        child = at + at - uint64(start) + uint64(1)
        if child >= end:
            break
        other = min(child + uint64(1), end - uint64(1))
        child += uint64(_is_worse(scores[other], items[other], scores[child], items[child]))
        if not _is_worse(scores[child], items[child], score, item):
            break
        scores[at] = scores[child]
        items[at] = items[child]
        at = child
    scores[at] = score
    items[at] = item


@inline
def _may_give(wanted: Wanted, query: int, item: int) -> bool:
    if len(wanted.allowed) and not wanted.allowed[item]:
        return False
    low = wanted.seen_bounds[query]
    high = end = wanted.seen_bounds[query + 1]
    while low < high:
        middle = (low + high) // 2
        if wanted.seen[uint64(middle)] < item:
            low = middle + 1
        else:
            high = middle
    return low == end or wanted.seen[uint64(low)] != item


class Heaps(NamedTuple):
    """One part's line of `Found`, flat, and room for one vector."""

    scores: np.ndarray
    items: np.ndarray
    leads: np.ndarray
    size: int
    lanes: np.ndarray


@inline
def _offer(wanted: Wanted, heaps: Heaps, query: int, tile: int, scores: Any) -> None:
    start = query * heaps.size
    better = above(scores, splat(heaps.scores[uint64(start)]))
    if better:
        store(heaps.lanes, 0, LANES, scores)
        while better:
            lane = int64(ones(~better & (better - uint64(1))))
            better &= better - uint64(1)
            score = heaps.lanes[lane]
            item = tile * LANES + lane
            if score > heaps.scores[start] and _may_give(wanted, query, item):
                _replace_worst(heaps.scores, heaps.items, start, heaps.size, score, item)
    if len(wanted.marks):
        for at in range(wanted.mark_bounds[query], wanted.mark_bounds[query + 1]):
            mark = splat(wanted.marks[uint64(at)])
            lead = int64(ones(above(mark, scores))) - int64(ones(above(scores, mark)))
            heaps.leads[uint64(at)] += lead


@inline
def _scan_group(
    tiles: Tiles, queries: Queries, wanted: Wanted, heaps: Heaps, query: int, tile: int
) -> None:
    pairs = tiles.codes.shape[1]
    words = queries.words
    first = second = third = fourth = fifth = sixth = splat(0.0)
    for pair in range(uint64(pairs)):
        codes = load_pairs(tiles.codes, (tile * pairs + int64(pair)) * 2 * LANES)
        first = add_pairs(first, codes, words[uint64(query), pair])
        second = add_pairs(second, codes, words[uint64(query + 1), pair])
        third = add_pairs(third, codes, words[uint64(query + 2), pair])
        fourth = add_pairs(fourth, codes, words[uint64(query + 3), pair])
        fifth = add_pairs(fifth, codes, words[uint64(query + 4), pair])
        sixth = add_pairs(sixth, codes, words[uint64(query + 5), pair])
    _offer(wanted, heaps, query, tile, _scores(tiles, queries, query, tile, first))
    _offer(wanted, heaps, query + 1, tile, _scores(tiles, queries, query + 1, tile, second))
    _offer(wanted, heaps, query + 2, tile, _scores(tiles, queries, query + 2, tile, third))
    _offer(wanted, heaps, query + 3, tile, _scores(tiles, queries, query + 3, tile, fourth))
    _offer(wanted, heaps, query + 4, tile, _scores(tiles, queries, query + 4, tile, fifth))
    _offer(wanted, heaps, query + 5, tile, _scores(tiles, queries, query + 5, tile, sixth))


@inline
def _sort(heaps: Heaps, query: int) -> None:
    start = query * heaps.size
    for size in range(heaps.size - 1, 0, -1):
        score = heaps.scores[start + size]
        item = heaps.items[start + size]
        heaps.scores[start + size] = heaps.scores[start]
        heaps.items[start + size] = heaps.items[start]
        _replace_worst(heaps.scores, heaps.items, start, size, score, item)


@inline
def select_one(
    tiles: Tiles, queries: Queries, wanted: Wanted, heaps: Heaps, query: int, first: int, last: int
) -> None:
    """Leave one query's best items of the tiles `first:last` in its heap, in their order."""
    for tile in range(first, last):
        _offer(wanted, heaps, query, tile, tile_scores(tiles, queries, query, tile))
    _sort(heaps, query)


@threaded
def select(
    task: int, tasks: int, tiles: Tiles, queries: Queries, wanted: Wanted, found: Found
) -> None:
    """Threads share the queries if `found` has one part, and otherwise the parts of the table."""
    parts, count, size = found.scores.shape
    first, last = share(task, tasks, count) if parts == 1 else (0, count)
    lanes = np.empty(LANES, np.float32)
    for part in range(task if parts > 1 else 0, parts, tasks):
        scores = found.scores[part].ravel()
        heaps = Heaps(scores, found.items[part].ravel(), found.leads[part], size, lanes)
        first_tile, last_tile = share(part, parts, len(tiles.codes))
        grouped = last - (last - first) % _GROUP
        for query in range(first, grouped, _GROUP):
            for tile in range(first_tile, last_tile):
                _scan_group(tiles, queries, wanted, heaps, query, tile)
        for query in range(first, grouped):
            _sort(heaps, query)
        for query in range(grouped, last):
            select_one(tiles, queries, wanted, heaps, query, first_tile, last_tile)


@serial
def pair_scores(
    tiles: Tiles, queries: Queries, items: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """The scores that `select` gives each query's `items`."""
    out = np.empty(len(items), np.float32)
    lanes = np.empty(LANES, np.float32)
    for query in range(len(bounds) - 1):
        for at in range(bounds[query], bounds[query + 1]):
            store(lanes, 0, LANES, tile_scores(tiles, queries, query, items[at] // LANES))
            out[at] = lanes[items[at] % LANES]
    return out


@serial
def leads_among(
    marks: np.ndarray, mark_bounds: np.ndarray, scores: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """`Found.leads`, among only some scores of each query."""
    leads = np.zeros(len(marks), np.int64)
    for query in range(len(bounds) - 1):
        own = scores[bounds[query] : bounds[query + 1]]
        for at in range(mark_bounds[query], mark_bounds[query + 1]):
            for score in own:
                leads[at] += int64(marks[at] > score) - int64(marks[at] < score)
    return leads
