"""Which row each key has, in a few bits per key.

Each vocabulary has one row for unseen IDs, then a row for each exactly stored key in ascending
order, then one for each fingerprint. The file holds the two sorted sets in Elias-Fano form. In
memory the high bits become a bucket directory and the low bits stay packed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from leanrec.kernels.ids import bits
from leanrec.kernels.ids.find import SET, SMALL, IndexTables, find
from leanrec.kernels.ids.hashing import MISSING, mixed
from leanrec.storage.section import Tree, array_size, expect

FALSE_MATCH_BITS = 16
"""An unseen ID matches a fingerprint at most once in 2^16 look-ups."""

_DENSE_BITS = 2
_BUCKET_BITS = 3  # about eight keys to a bucket


class _Sets(NamedTuple):
    least: int  # exact values are `key - least + 1`, and 0 for the missing key
    print_bits: int
    exact: np.ndarray
    prints: np.ndarray


def fingerprinted(keys: np.ndarray) -> np.ndarray:
    """Which keys are cut to fingerprints in a vocabulary that allows it."""
    return (keys != MISSING) & ((keys >= SMALL) | (keys <= -SMALL))


def _sets(keys: np.ndarray, lossy: bool, loose_bits: int | None) -> _Sets:
    cut = fingerprinted(keys) & lossy
    exact = np.sort(keys[~cut])
    hashes = np.sort(mixed(keys[cut]))
    present = exact[exact != MISSING]
    least = int(present[0]) if len(present) else 0
    values = np.where(exact == MISSING, 0, exact - least + 1).view(np.uint64)
    if not len(hashes):
        return _Sets(least, 0, values, hashes)
    if loose_bits:
        size = loose_bits + (len(hashes) - 1).bit_length()
        return _Sets(least, size, values, np.unique(hashes >> np.uint64(64 - size)))
    closest = int((hashes[1:] ^ hashes[:-1]).min(initial=2**63))
    # Long enough for the false-match rate, and for no two kept keys to share a fingerprint.
    size = max(FALSE_MATCH_BITS + (len(hashes) - 1).bit_length(), 65 - closest.bit_length())
    return _Sets(least, size, values, hashes >> np.uint64(64 - size))


def _low_bits(values: np.ndarray) -> int:
    return max((int(values[-1]) // len(values)).bit_length() - 1, 0) if len(values) else 0


def _halve(sets: list[np.ndarray], widths: list[int]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each set's high bits, and all the low bits packed."""
    highs = [values >> np.uint64(width) for values, width in zip(sets, widths, strict=True)]
    counts = [len(values) for values in sets]
    lows = np.concatenate(sets)
    for own, width in zip(np.split(lows, np.cumsum(counts)[:-1]), widths, strict=True):
        own &= np.uint64(2**width - 1)
    packed = bits.pack(lows, np.repeat(np.array(widths, np.uint8), counts))
    return [high.view(np.int64) for high in highs], packed


class KeyIndex:
    """Maps the keys of several vocabularies to the rows of one table."""

    def __init__(self, vocabularies: list[_Sets]) -> None:
        self._least = np.array([sets.least for sets in vocabularies], np.int64)
        self._print_bits = np.array([sets.print_bits for sets in vocabularies], np.int64)
        sets = [values for entry in vocabularies for values in (entry.exact, entry.prints)]
        counts = np.array([len(values) for values in sets], np.int64)
        self.starts = np.r_[0, np.cumsum(counts.reshape(-1, 2).sum(1) + 1)]
        """Each vocabulary's first row, which is its unseen row, and the number of rows."""

        widths = [min(_low_bits(values) + _BUCKET_BITS, 63) for values in sets]
        highs, lows = _halve(sets, widths)
        directories = [np.r_[0, np.cumsum(np.bincount(high))] for high in highs]
        lengths = np.array([len(directory) for directory in directories])
        self._sets = np.zeros(len(sets), SET)
        self._sets["first_row"] = np.cumsum(counts) - counts + np.arange(len(sets)) // 2 + 1
        self._sets["buckets"] = lengths - 1
        self._sets["directory_at"] = np.cumsum(lengths) - lengths
        self._sets["low_bits"] = widths
        self._sets["bits_at"] = np.cumsum(counts * widths) - counts * widths
        self._directory = np.concatenate(directories).astype(np.uint32)
        self._words = bits.as_words(lows)

    @classmethod
    def build(
        cls, keys: Sequence[np.ndarray], lossy: Sequence[bool], loose_bits: int | None = None
    ) -> Self:
        """An index of each vocabulary's distinct `keys`. `lossy` ones may use fingerprints.

        `loose_bits` stand in for `FALSE_MATCH_BITS`, and let two keys share a row.
        """
        return cls([_sets(*vocabulary, loose_bits) for vocabulary in zip(keys, lossy, strict=True)])

    @classmethod
    def joined(cls, indexes: Sequence["KeyIndex"]) -> Self:
        """One index of all their vocabularies, end to end."""
        vocabularies = []
        for index in indexes:
            sets = index.values()
            parts = index._least.tolist(), index._print_bits.tolist(), sets[::2], sets[1::2]
            vocabularies += [_Sets(*vocabulary) for vocabulary in zip(*parts, strict=True)]
        return cls(vocabularies)

    @classmethod
    def remap(
        cls, keys: np.ndarray, starts: np.ndarray, kept: np.ndarray | bool, lossy: Sequence[bool]
    ) -> tuple[Self, np.ndarray]:
        """An index of a table's rows in the mask `kept`, and the old row of each of its rows.

        The table has a key for each row, and vocabularies that begin at `starts` with their
        unseen rows. Those always stay, and their keys mean nothing.
        """
        has_key = np.full(len(keys), kept)
        has_key[starts[:-1]] = False
        rows = np.flatnonzero(has_key)
        bounds = np.asarray(np.searchsorted(rows, starts))
        index = cls.build(np.split(keys[rows], bounds[1:-1]), lossy)
        sources = np.repeat(starts[:-1], np.diff(index.starts))
        sources[index.find(keys[rows], bounds)] = rows
        return index, sources

    @property
    def rows(self) -> int:
        """How many rows the table needs."""
        return int(self.starts[-1])

    @property
    def tables(self) -> IndexTables:
        """What the kernels search."""
        return IndexTables(self._least, self._print_bits, self._sets, self._directory, self._words)

    def find(self, keys: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """The row of each key. Vocabulary `v` is asked for `keys[bounds[v]:bounds[v + 1]]`."""
        rows = np.empty(len(keys), np.int64)
        find(np.require(keys, np.int64, ["C", "W"]), bounds, self.tables, rows)
        return rows

    def find_in(self, vocab: int, keys: np.ndarray) -> np.ndarray:
        """The rows of keys that all belong to one vocabulary."""
        return self.find(keys, np.where(np.arange(len(self.starts)) > vocab, len(keys), 0))

    def values(self) -> list[np.ndarray]:
        """Each vocabulary's exact set and then its fingerprints, as sorted uint64."""
        directories = np.split(self._directory, self._sets["directory_at"][1:])
        counts = [int(directory[-1]) for directory in directories]
        widths = np.repeat(self._sets["low_bits"].astype(np.uint8), counts)
        lows = bits.unpack(self._words.view(np.uint8)[: bits.byte_count(widths)], widths)
        sets = np.split(lows, np.cumsum(counts)[:-1])
        for values, directory, width in zip(sets, directories, self._sets["low_bits"], strict=True):
            highs = np.arange(len(directory) - 1, dtype=np.uint64) << np.uint64(width)
            values += np.repeat(highs, np.diff(directory))
        return sets

    @staticmethod
    def _elias_fano(sets: list[np.ndarray]) -> Tree:
        # A dense set's low bits say much about each other, which only its high bits' coding uses.
        widths = [width * (width > _DENSE_BITS) for width in map(_low_bits, sets)]
        highs, lows = _halve(sets, widths)
        ones = np.cumsum(np.concatenate([np.diff(high, prepend=0) + 1 for high in highs])) - 1
        unary = np.zeros(ones.max(initial=-1) + 1, bool)
        unary[ones] = True
        counts = [len(values) for values in sets]
        return {"n": counts, "w": widths, "low": lows, "high": np.packbits(unary, None, "little")}

    def state(self) -> Tree:
        """The stored form."""
        return {
            "least": self._least.tolist(),
            "print": self._print_bits.tolist(),
            **self._elias_fano(self.values()),
        }

    def bytes_by_vocabulary(self) -> np.ndarray:
        """What each vocabulary's keys would take if they were stored alone."""
        sets = self.values()
        alone = [self._elias_fano(sets[at : at + 2]) for at in range(0, len(sets), 2)]
        empty = 2 * array_size(np.empty(0, np.uint8))
        return np.array([array_size(one["low"]) + array_size(one["high"]) - empty for one in alone])

    @classmethod
    def from_state(cls, state: Tree) -> Self:
        """The index that `state` describes. Raises ValueError if it is inconsistent."""
        counts, widths, least, prints = (
            expect(np.array(state[name], np.int64), "i8", -1)
            for name in ("n", "w", "least", "print")
        )
        unary = np.unpackbits(expect(state["high"], "u1", -1), bitorder="little")
        gaps = np.diff(np.flatnonzero(unary), prepend=-1) - 1
        if (
            sum(state["n"]) != len(gaps)
            or counts.min() < 0
            or not 0 <= widths.min() <= widths.max() < 64
            or not 0 <= prints.min() <= prints.max() <= 64
        ):
            raise ValueError("inconsistent keys")
        lows = bits.unpack(expect(state["low"], "u1", -1), np.repeat(widths.astype("u1"), counts))
        cuts = np.cumsum(counts)[:-1]
        sets = np.split(lows, cuts)
        for values, gap, width in zip(sets, np.split(gaps, cuts), widths, strict=True):
            values += np.cumsum(gap).astype(np.uint64) << np.uint64(width)
        if any((values[1:] <= values[:-1]).any() for values in sets):
            raise ValueError("keys out of order")
        parts = zip(least.tolist(), prints.tolist(), sets[::2], sets[1::2], strict=True)
        return cls([_Sets(*vocabulary) for vocabulary in parts])
