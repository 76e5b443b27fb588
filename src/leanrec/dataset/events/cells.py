"""The cells of a log of events: scanned once, in chunks, and described from all the chunks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from leanrec.dataset.infer import roles
from leanrec.dataset.memory import Allowance
from leanrec.dataset.scan import Chunk, Scanned, scan, scan_whole
from leanrec.errors import DataError
from leanrec.features.ids import tidy
from leanrec.io.sources import Source
from leanrec.io.spill import SpillFile

_SAMPLED_CELLS = 500_000
_USER_BYTES = 80  # its key and hash slots, and a count
_ITEM_BYTES = 400  # its text, key and counts, and a narrow row of the table


def check_ids(users: int, items: int, allowance: Allowance) -> None:
    """Events go to disk, but users and items stay in memory."""
    if _USER_BYTES * users + _ITEM_BYTES * items > allowance.table + allowance.buffer:
        counts = [f"{n:,} {name}" for n, name in ((users, "users"), (items, "items")) if n]
        raise DataError(
            f"The log has at least {' and '.join(counts)}, more than memory holds. "
            "Raise --memory, or train on the latest events."
        )


def is_whole(ids: Scanned) -> bool:
    """Whether every ID is an integer."""
    return roles.integer_valued(replace(ids, cells=tidy(ids.cells)))


def _distinct(column: Scanned, picks: np.ndarray | None = None) -> Scanned:
    """All of the column's distinct cells or the picked ones, without its rows."""
    if picks is not None:
        column = replace(column, cells=column.cells.take(picks), keys=column.keys[picks])
    return replace(column, codes=np.empty(0, np.int32))


def chunks_of(
    source: Source,
    names: Sequence[str],
    advance: Callable[[int], None],
    allowance: Allowance,
    copies: int,
) -> Iterator[Chunk]:
    """The first two `names` must be filled. Events that have `copies` must all fit in memory."""
    columns: dict[str, str | None] = dict.fromkeys(names)
    if copies > 1:
        most = (allowance.table + allowance.chunk + allowance.buffer) / copies
        yield scan_whole(source, columns, names[:2], advance, most)
        return
    empty = True
    for chunk in scan(source.filled_batches(names, names[:2]), columns, advance, allowance.chunk):
        empty = False
        yield chunk
    if empty:
        raise DataError(f"There are no rows in {source.where}.")


class EventCells:
    """A log's chunks. The full ones are spilled, so a small log's only chunk is not."""

    def __init__(self, chunks: Iterator[Chunk], user: str, item: str, allowance: Allowance) -> None:
        self._chunks: deque[Chunk] = deque()
        self.whole_users = True
        self.checksums: list[int] = []
        listed: list[Scanned] = []
        spill_file = SpillFile(allowance.buffer)
        for chunk in chunks:
            self.whole_users = self.whole_users and is_whole(chunk[user])
            listed = [Scanned.join([*listed, _distinct(chunk[item])])]
            check_ids(0, len(listed[0].keys), allowance)
            self.checksums.append(chunk.checksum())
            if chunk.cost >= allowance.chunk:
                chunk.spill(spill_file)
            self._chunks.append(chunk)
        self.items = listed[0]
        """The distinct cells of the items' column."""

    def sample(self, name: str) -> Scanned:
        """A column's distinct cells or, of a large log, an even sample of every chunk's."""
        if len(self._chunks) == 1:
            return self._chunks[0][name]
        most = _SAMPLED_CELLS // len(self._chunks) + 2
        parts = []
        for chunk in self._chunks:
            column = chunk[name]
            picks = np.linspace(0, len(column.keys) - 1, min(most, len(column.keys)), dtype=int)
            parts.append(_distinct(column, picks))
        return Scanned.join(parts)

    def drain(self) -> Iterator[Chunk]:
        """The chunks, for the last time."""
        while self._chunks:
            yield self._chunks.popleft()
