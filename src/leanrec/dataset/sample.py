"""A sample of a whole log, from which the columns' roles are settled."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from leanrec.dataset.scan import Chunk, Scanned
from leanrec.distributed.group import ProcessGroup
from leanrec.features import cells as reading
from leanrec.features import times
from leanrec.features.labels import MAX_CLASSES
from leanrec.kernels.compiler.jit import in_parallel

_SPELLINGS = 64
_AMPLE = 250_000_000  # the cost of about 10 million cells


class Sample(NamedTuple):
    """`share` of the log's rows, of which those in the mask `given` came as `--valid`."""

    columns: dict[str, Scanned]
    given: np.ndarray
    share: float
    capacity: int
    """How many of the log's rows could be in memory at once."""


def _witnesses(column: Scanned) -> np.ndarray:
    """One cell of each spelling, such as `1`, `1.0`, `01` or `x1`.

    One odd cell can change a column's role, and a sample would miss it.
    """
    head = column.cells[:200]
    if len(head) == 200 and reading.number_share(head) < 0.5 and not times.look_like_dates(head):
        return np.arange(_SPELLINGS)
    # Plain integers all have one shape, and are told by their keys, far sooner than by a pattern.
    is_plain = pc.ascii_is_decimal(column.cells).fill_null(False).to_numpy(zero_copy_only=False)
    is_plain &= (column.keys > 0) & (column.keys < 2**32)
    is_plain[np.flatnonzero(is_plain)[:1]] = False
    others = np.flatnonzero(~is_plain)
    shapes = pc.replace_substring_regex(column.cells.take(others), r"[1-9]\d{0,17}", "1")
    firsts = np.unique(shapes.dictionary_encode().indices.to_numpy(), return_index=True)[1]
    odd = others[firsts[:_SPELLINGS]]
    return np.r_[odd, np.arange(min(len(column.keys), _SPELLINGS))]


def _part(chunk: Chunk, rows: np.ndarray | None, name: str) -> Scanned:
    column = chunk[name]
    return column if rows is None else column.take(rows, _witnesses(column))


def draw(
    train: Sequence[Chunk],
    valid: Sequence[Chunk],
    labels: Sequence[str],
    most: int,
    world: ProcessGroup,
) -> Sample:
    """The same sample on every rank, at a cost of at most `most`. A small log is taken whole."""
    chunks = [*train, *valid]
    random = np.random.default_rng(world.rank)
    cost = sum(world.gather(sum(chunk.cost for chunk in chunks)))
    share = 1 if cost <= most else min(most, _AMPLE) / cost
    parts = []
    for at, chunk in enumerate(chunks):
        rows = np.arange(chunk.rows)
        whole = share == 1
        if not whole:
            # Each class is in the sample, however rare.
            kept = random.random(chunk.rows) < share
            for codes in (chunk[label].codes for label in labels):
                if codes.max() <= 2 * MAX_CLASSES:
                    kept[np.unique(codes, return_index=True)[1]] = True
            rows = np.flatnonzero(kept)
        taken = in_parallel(partial(_part, chunk, None if whole else rows), chunk.readers)
        parts.append((taken, np.full(len(rows), at >= len(train))))
    everyone, given = zip(*(part for own in world.gather(parts) for part in own), strict=True)
    joined = in_parallel(Scanned.join, zip(*everyone, strict=True))
    mask = np.concatenate(given)
    capacity = round(len(mask) / share * most / cost)
    return Sample({column.name: column for column in joined}, mask, share, capacity)
