"""Every key of a log, numbered once, so that examples are small integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from leanrec.host import paging
from leanrec.storage.keyindex import KeyIndex

RARE = 0x6A09E667F3BCC909
"""The key of the code that stands for all the IDs that a vocabulary did not admit."""


@dataclass(frozen=True)
class Vocabulary:
    """Vocabulary `v` has the codes `starts[v]:starts[v + 1]`."""

    keys: np.ndarray
    """The key of each code."""
    counts: np.ndarray
    """How often each code occurs in training. It is 0 for an ID of the validation rows only."""
    starts: np.ndarray
    hashed: Sequence[bool]
    """Whether a vocabulary holds hashed text, and not integers only."""

    def __post_init__(self) -> None:
        for name in ("keys", "counts"):
            object.__setattr__(self, name, paging.stored(getattr(self, name)))

    @property
    def sizes(self) -> np.ndarray:
        """How many codes each vocabulary has."""
        return np.diff(self.starts)

    def frequent(self, least: int) -> np.ndarray:
        """A mask of the IDs that occur `least` times or more. A faded count is rounded up."""
        return (self.counts > least - 1) & (self.keys != RARE)

    @cached_property
    def ranking(self) -> np.ndarray:
        """The IDs' codes, most frequent first."""
        order = np.argsort(np.where(self.keys == RARE, 1, -self.counts), kind="stable")
        return paging.stored(order)

    def entries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The keys and counts of each vocabulary's IDs."""
        pairs = zip(self.split(self.keys), self.split(self.counts), strict=True)
        return [(keys[keys != RARE], counts[keys != RARE]) for keys, counts in pairs]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """One value per code, as an array for each vocabulary."""
        return [values[start:stop] for start, stop in pairwise(self.starts)]

    def select(self, vocabs: Sequence[int]) -> "Vocabulary":
        """The same for some of the vocabularies only."""
        keys, counts = (
            [parts[vocab] for vocab in vocabs]
            for parts in map(self.split, (self.keys, self.counts))
        )
        starts = np.cumsum([0, *map(len, keys)])
        hashed = [self.hashed[vocab] for vocab in vocabs]
        return Vocabulary(np.concatenate(keys), np.concatenate(counts), starts, hashed)

    def where(self, mask: np.ndarray) -> "Vocabulary":
        """The same with only the codes in the mask."""
        starts = np.cumsum([0, *map(np.count_nonzero, self.split(mask))])
        return Vocabulary(self.keys[mask], self.counts[mask], starts, self.hashed)

    def index(self, admitted: np.ndarray, fingerprints: bool) -> KeyIndex:
        """An index with a row for each code in the mask `admitted`."""
        paging.release()
        pairs = zip(self.split(self.keys), self.split(admitted), strict=True)
        lossy = [fingerprints and hashed for hashed in self.hashed]
        return KeyIndex.build([keys[mask] for keys, mask in pairs], lossy)

    def rows(self, index: KeyIndex) -> np.ndarray:
        """The row that each code has in `index`."""
        return index.find(self.keys, self.starts)
