"""From what each rank has encoded for itself, to validation rows and counts that all agree on."""

from dataclasses import replace

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.numbering import Numbering
from leanrec.dataset.vocab.vocabulary import RARE
from leanrec.features.examples import Examples
from leanrec.host import paging


def _with_all_valid(dataset: Dataset, numbers: Numbering) -> Dataset:
    """The dataset with every rank's validation rows, and with codes for their keys."""
    old = dataset.vocabulary
    uses = np.zeros(len(old.keys))
    dataset.valid.count_ids(uses)
    used = uses > 0
    del uses
    valid = dataset.valid.translate(np.cumsum(used, dtype=np.int32) - np.int32(1))
    parts = dataset.world.gather((old.where(used), valid))
    wanted = zip(*(part.split(part.keys) for part, _ in parts), strict=True)
    admitted = []
    for vocab, (own, theirs) in enumerate(zip(old.split(old.keys), wanted, strict=True)):
        keys = np.concatenate(theirs)
        lacking = keys[(numbers.codes(vocab, keys) == old.starts[vocab]) & (keys != RARE)]
        admitted.append(np.concatenate([own[1:], np.unique(lacking)]))
    wider = Numbering(dataset.schema, admitted, old.hashed)
    del admitted
    codes = paging.stored(wider.codes_of(old))

    def moved(counts: np.ndarray) -> np.ndarray:
        return np.bincount(codes, counts, len(wider.vocabulary.keys))

    dataset = dataset.mapped(lambda examples: examples.translate(codes))
    held = dataset.held_out
    return replace(
        dataset,
        vocabulary=replace(wider.vocabulary, counts=moved(old.counts)),
        valid=Examples.join([rows.translate(wider.codes_of(part)) for part, rows in parts]),
        held_out=held and held._replace(counts=moved(held.counts)),
    )


def agreed(dataset: Dataset, numbers: Numbering) -> Dataset:
    """The dataset with the validation rows and the counts of all the ranks."""
    world = dataset.world
    if world.size == 1:
        return dataset
    if dataset.sharded:
        dataset = _with_all_valid(dataset, numbers)
    else:
        dataset = replace(dataset, valid=Examples.join(world.gather(dataset.valid)))
    held = dataset.held_out
    return replace(
        dataset,
        vocabulary=replace(dataset.vocabulary, counts=dataset.summed(dataset.vocabulary.counts)),
        held_out=held and held._replace(counts=paging.stored(dataset.summed(held.counts))),
    )
