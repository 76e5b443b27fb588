"""How much of a log, and how many IDs, training may hold at once."""

from dataclasses import dataclass
from typing import Self

from leanrec.errors import OptionError
from leanrec.host import limits, paging
from leanrec.sizes import format_size

LEAST = 1_000_000_000
_RUNTIME = 800_000_000  # PyTorch, Numba while it compiles, Arrow's buffers and one batch
_LARGEST_CHUNK = 400_000_000  # a larger one shuffles no better, and misses the caches more
_USUAL = 8_000_000_000
_NARROW = 17  # floats
_COUNT_BYTES = 400  # for each combination of values, so that their counts take a small part
_EVENT_BYTES = 200  # in a log that stays in memory, with the copies that sorting and training make
_WINDOW_BYTES = 120  # of an event that is being trained on


def bytes_per_id(width: int) -> int:
    """A row is held live, averaged, at its best and in a rival fit, and copied to be packed."""
    return 24 * width + 200


def paged_bytes_per_id(width: int, tables: int = 1) -> int:
    """With all but the live table paged. Under a narrow one, indexing the keys takes the most.

    An update has two `tables`: the old rows, and the changes to them.
    """
    return tables * (4 * max(width, _NARROW) + 60)


@dataclass(frozen=True)
class Allowance:
    """`chunk` bytes for rows of the log, and `table` bytes for all that is held about each ID."""

    chunk: int
    table: int
    buffer: int = 0
    """For rows that would otherwise go to a temporary file."""

    @classmethod
    def of(cls, memory: int | None) -> Self:
        """The shares of `--memory`, which by default is half of what the process may hold."""
        if memory is None:
            most = limits.memory()
            memory = max(most // 2, LEAST) if most else _USUAL
        if memory < LEAST:
            raise OptionError(
                f"--memory must be at least {format_size(LEAST)}: PyTorch and the compiler take "
                "most of that."
            )
        spare = memory - _RUNTIME
        chunk = min(spare // 4, _LARGEST_CHUNK)
        buffer = spare // 4 - chunk
        return cls(chunk, spare - 2 * chunk - buffer, buffer)

    @property
    def events(self) -> int:
        """The most events of a log that stays in memory."""
        return (self.chunk + self.buffer + self.table // 2) // _EVENT_BYTES

    @property
    def window(self) -> int:
        """How many events of a larger log are shuffled together."""
        return self.chunk // _WINDOW_BYTES

    def ids(self, width: int) -> int:
        """How many IDs can be trained with `width` floats each."""
        return self.table // bytes_per_id(width)

    def paged_ids(self, width: int, tables: int = 1) -> int:
        """The same with paging. Then no rows are buffered, and only a shard is in memory."""
        return (self.table + self.buffer + self.chunk) // paged_bytes_per_id(width, tables)

    def holds(self, ids: int, width: int, tables: int = 1) -> bool:
        """Whether this run can train so many IDs with `width` floats each."""
        return ids <= (self.paged_ids(width, tables) if paging.is_on() else self.ids(width))

    @property
    def combinations(self) -> int:
        """How many combinations of values may be counted, for counters or for crosses."""
        return self.table // _COUNT_BYTES // (3 if paging.is_on() else 1)
