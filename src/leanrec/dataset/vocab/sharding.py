"""A vocabulary of which each rank holds a part: the keys that it owns, and those of its own rows.

Each rank numbers its part for itself, so ranks speak to each other of keys and never of codes.
The counts are those of all the ranks. A whole vocabulary on every rank is one such sharding.
"""

from dataclasses import replace

import numpy as np

from leanrec.dataset.vocab.counts import Counts
from leanrec.dataset.vocab.vocabulary import RARE, Vocabulary
from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.placement import Placement
from leanrec.distributed.route import Route, owners_of


def summed_by_owners(
    keys: np.ndarray, counts: np.ndarray, world: ProcessGroup
) -> tuple[np.ndarray, Counts]:
    """The sum of all the ranks' counts for each of `keys`, and for each that this rank owns."""
    route = Route(world, owners_of(keys, world))
    arrived = route.send(keys)
    owned = Counts()
    owned.add(arrived, route.send(counts))
    return route.reply(owned.of(arrived)[0]), owned


def summed(vocabulary: Vocabulary, counts: np.ndarray, world: ProcessGroup) -> np.ndarray:
    """From a count for each of this rank's codes, to the sum over the ranks that have its key."""
    totals = np.empty(len(counts))
    for keys, own, out in zip(
        *map(vocabulary.split, (vocabulary.keys, counts, totals)), strict=True
    ):
        out[:] = summed_by_owners(keys, own, world)[0]
    return totals


def is_owned(vocabulary: Vocabulary, world: ProcessGroup) -> np.ndarray:
    """A mask of this rank's shard. Every shard has the codes that stand for no one key."""
    return (owners_of(vocabulary.keys, world) == world.rank) | (vocabulary.keys == RARE)


def most_frequent(shard: Vocabulary, count: int, least: int, world: ProcessGroup) -> Vocabulary:
    """The `count` most frequent IDs of all the shards, of those that occur `least` times."""

    def top(vocabulary: Vocabulary) -> Vocabulary:
        mask = vocabulary.frequent(least)
        if count < np.count_nonzero(mask):
            mask[vocabulary.ranking[count:]] = False
        return vocabulary.where(mask)

    parts = [part.entries() for part in world.gather(top(shard))]
    keys, counts = [], []
    for entries in zip(*parts, strict=True):
        own_keys, own_counts = map(np.concatenate, zip(*entries, strict=True))
        order = np.argsort(own_keys)  # ties then fall as they do in one process
        keys.append(own_keys[order])
        counts.append(own_counts[order])
    starts = np.cumsum([0, *map(len, keys)])
    return top(Vocabulary(np.concatenate(keys), np.concatenate(counts), starts, shard.hashed))


def collected(shard: Vocabulary, world: ProcessGroup) -> Vocabulary:
    """The whole vocabulary, on rank 0."""
    placement = Placement.of_shards(world, shard.starts)
    keys, counts = map(placement.collect, (shard.keys, shard.counts))
    return replace(shard, keys=keys, counts=counts, starts=placement.whole_starts)


def dealt(whole: Vocabulary, world: ProcessGroup) -> Vocabulary:
    """This rank's shard of rank 0's vocabulary."""
    placement = Placement.of_whole(world, whole.keys, whole.starts)
    keys, counts = map(placement.deal, (whole.keys, whole.counts))
    return replace(whole, keys=keys, counts=counts, starts=placement.starts)
