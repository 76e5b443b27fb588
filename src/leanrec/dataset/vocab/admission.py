"""Which of a log's IDs get a code: all that occur often enough, or the most frequent that fit."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leanrec.dataset.vocab.counts import Counts
from leanrec.dataset.vocab.sharding import summed_by_owners
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.distributed.route import owners_of
from leanrec.io.spill import Spilled, SpillFile
from leanrec.kernels.ids.hashing import mixed

_SLICES = 2**12  # of the keys' hashes

_log = logging.getLogger(__name__)


class Capacity(NamedTuple):
    """How many IDs fit."""

    held: int
    """With every copy of the table in memory."""
    most: int
    """With the copies paged, if they can be."""


class _Run(NamedTuple):
    """Spilled counts. Slice `s` of the hashes has those at `bounds[s]:bounds[s + 1]`."""

    keys: Spilled | np.ndarray
    counts: Spilled | np.ndarray
    bounds: np.ndarray


class Census:
    """Exact counts of each vocabulary's keys. About `room` keys are in memory at once.

    If it is `sharded`, a rank learns the totals only of the keys that it has met or that it owns.
    """

    def __init__(
        self, vocabularies: int, room: int, world: ProcessGroup, sharded: bool = False
    ) -> None:
        self.counts = [Counts() for _ in range(vocabularies)]
        """Add to these, and then call `make_room`."""
        self.room = room
        self.shards = world if sharded else SINGLE
        """The ranks whose totals differ."""
        self._world = world
        self._runs: list[list[_Run]] = [[] for _ in range(vocabularies)]
        self._spill_file = SpillFile()

    def _spill(self, vocab: int) -> None:
        own = self.counts[vocab]
        self.counts[vocab] = Counts()
        keys = own.keys
        slices = (mixed(keys) % np.uint64(_SLICES)).astype(np.uint16)
        order = np.argsort(slices, kind="stable")
        bounds = np.r_[0, np.cumsum(np.bincount(slices, minlength=_SLICES))]
        put = self._spill_file.put
        self._runs[vocab].append(_Run(put(keys[order]), put(own.sums[0][order]), bounds))

    def make_room(self) -> None:
        """If too many keys are in memory, spill the largest vocabularies' counts."""
        sizes = np.array(list(map(len, self.counts)))
        if sizes.sum() > self.room:
            while sizes.sum() > self.room // 4:
                self._spill(int(sizes.argmax()))
                sizes[sizes.argmax()] = 0

    def owns(self, keys: np.ndarray) -> np.ndarray:
        """A mask of this rank's keys, so that a sum over the `shards` has each key once."""
        if self.shards.size == 1:
            return np.ones(len(keys), bool)
        return owners_of(keys, self.shards) == self.shards.rank

    def _merged(self, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
        """Keys, and their counts on all the ranks."""
        if self.shards.size == 1:
            counts.merge(self._world)
            return counts.keys, counts.sums[0]
        keys = counts.keys
        totals, owned = summed_by_owners(keys, counts.sums[0], self.shards)
        others = ~self.owns(keys)
        return np.r_[owned.keys, keys[others]], np.r_[owned.sums[0], totals[others]]

    def _parts(self, vocab: int, parts: int) -> Iterator[Counts]:
        """This rank's counts of a vocabulary, in parts that have no key in common."""
        if self._runs[vocab] or parts > 1:
            self._spill(vocab)
        for part in range(parts):
            counts = self.counts[vocab]
            self.counts[vocab] = Counts()
            for run in self._runs[vocab]:
                own = slice(*run.bounds[np.array([part, part + 1]) * _SLICES // parts])
                counts.add(run.keys[own], run.counts[own])
            yield counts

    def totals(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """A vocabulary, some of its keys and their counts, until each key has been given once."""
        spilled = [sum(len(run.keys) for run in runs) for runs in self._runs]
        sizes = self._world.all_reduce(np.add(spilled, list(map(len, self.counts))))
        room = max(min(self._world.gather(self.room)) // 4, 1)
        for vocab, size in enumerate(sizes):
            shared = self._world.size > 1 or spilled[vocab]
            for counts in self._parts(vocab, min(size // room + 1, _SLICES) if shared else 1):
                yield vocab, *self._merged(counts)


class _Histogram:
    """How many keys have each count. Faded counts are rounded up."""

    def __init__(self) -> None:
        self._keys = Counts()

    def add(self, counts: np.ndarray) -> None:
        self._keys.add(np.ceil(counts).astype(np.int64), np.ones(len(counts)))

    def over(self, bar: float) -> int:
        """How many keys have a higher count."""
        return int(self._keys.sums[0][self._keys.keys > bar].sum())

    def bar(self, most: int) -> int:
        """The least count that `most` keys or fewer are over. It is -1 if there are no more."""
        order = np.argsort(-self._keys.keys)
        past = np.cumsum(self._keys.sums[0][order]) > most
        return int(self._keys.keys[order[past.argmax()]]) if past.any() else -1


class _Ties:
    """Which of the `tied` keys at the bar fill the `spare` room."""

    def __init__(self, spare: int, tied: int, shards: ProcessGroup) -> None:
        self._spare = spare
        self._tied = tied
        self._sharded = shards.size > 1
        self._share = min(shards.gather(spare / tied if tied else 1))

    def chosen(self, keys: np.ndarray) -> np.ndarray | slice:
        """Among the next of them."""
        if self._sharded:  # every rank that has a key must choose alike
            return mixed(mixed(keys).view(np.int64)) / 2.0**64 < self._share
        count = self._spare * len(keys) // self._tied
        self._spare -= count
        self._tied -= len(keys)
        return slice(count)


def admit(census: Census, least: int, min_count: int, capacity: Capacity) -> list[np.ndarray]:
    """Each vocabulary's keys that occur `least` times or more, or the most frequent of them.

    Only from `min_count` does a key have a row, so rarer ones are no reason to page.
    """
    spill_file = SpillFile(8 * capacity.held)
    histogram = _Histogram()
    candidates = []
    shards = census.shards
    cells = 0.0
    for vocab, keys, counts in census.totals():
        cells += counts.sum(where=census.owns(keys))
        kept = counts >= least
        histogram.add(counts[kept])
        candidates.append((vocab, spill_file.put(keys[kept]), spill_file.put(counts[kept])))
    bar = max(histogram.bar(capacity.most), min(histogram.bar(capacity.held), min_count - 1))
    bar = max(shards.gather(bar))
    # Most IDs are rare, so those at the bar can be most of all. Some of them fill the room left.
    tied = histogram.over(bar - 1) - histogram.over(bar)
    spare = capacity.most - histogram.over(bar) if bar >= min_count else 0
    ties = _Ties(spare, tied, shards)
    found: list[list[np.ndarray]] = [[] for _ in census.counts]
    wanted = lost = lost_cells = 0.0
    for vocab, own_keys, own_counts in candidates:
        keys = own_keys[:]
        counts = own_counts[:]
        kept = counts > bar
        if len(at_bar := np.flatnonzero(np.ceil(counts) == bar)):
            kept[at_bar[ties.chosen(keys[at_bar])]] = True
        frequent = (counts > min_count - 1) & census.owns(keys)
        wanted += frequent.sum()
        lost += np.sum(frequent & ~kept)
        lost_cells += counts[frequent & ~kept].sum()
        found[vocab].append(keys[kept])
    wanted, lost, lost_cells, cells = shards.all_reduce(np.array([wanted, lost, lost_cells, cells]))
    if lost:
        _log.warning(
            "%s of %s IDs do not fit in --memory, and are left out. They occur %s times or fewer, "
            "in %.3g%% of the cells, and read their column's unseen row.",
            *(f"{lost:,.0f}", f"{wanted:,.0f}", bar, 100 * lost_cells / cells),
        )
    return [np.concatenate(found.pop(0)) for _ in census.counts]
