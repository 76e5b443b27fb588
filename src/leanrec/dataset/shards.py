"""Training examples as shards, of which one at a time is in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from leanrec.features.examples import Examples


@dataclass(frozen=True)
class Shards:
    """Each shard is a random sample of the whole, however the log was sorted."""

    sizes: Sequence[int]
    load: Callable[[int], Examples]

    @classmethod
    def of(cls, examples: Examples) -> "Shards":
        """One shard, which stays in memory."""
        return cls([len(examples)], lambda _: examples)

    @classmethod
    def across(cls, chunks: Sequence[Examples], count: int) -> "Shards":
        """`count` shards, each with a slice of every chunk. The chunks' rows must be shuffled."""

        def slices(shard: int) -> list[tuple[int, int]]:
            return [(len(c) * shard // count, len(c) * (shard + 1) // count) for c in chunks]

        def load(shard: int) -> Examples:
            pairs = zip(chunks, slices(shard), strict=True)
            return Examples.join([chunk.slice(*bounds) for chunk, bounds in pairs])

        return cls([sum(last - first for first, last in slices(at)) for at in range(count)], load)

    def __len__(self) -> int:
        return sum(self.sizes)

    def __iter__(self) -> Iterator[Examples]:
        return map(self.load, range(len(self.sizes)))

    def map(self, change: Callable[[Examples], Examples]) -> "Shards":
        """The same rows, changed as they are loaded."""
        if len(self.sizes) == 1:
            return Shards.of(change(self.load(0)))
        return Shards(self.sizes, lambda shard: change(self.load(shard)))

    def joined(self, other: "Shards") -> "Shards":
        """Each shard with the same one of `other`. They are joined when they are first loaded."""

        def load(shard: int) -> Examples:
            return Examples.join([self.load(shard), other.load(shard)])

        sizes = [own + more for own, more in zip(self.sizes, other.sizes, strict=True)]
        return Shards(sizes, functools.cache(load) if len(sizes) == 1 else load)

    def first(self, rows: int) -> "Shards":
        """The fewest shards that hold `rows` rows, or all of them."""
        count = 1
        while count < len(self.sizes) and sum(self.sizes[:count]) < rows:
            count += 1
        return Shards(self.sizes[:count], self.load)
