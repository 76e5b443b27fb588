"""Adding crosses to a dataset that has been read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leanrec.dataset.counter_features import combined, count
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.vocabulary import RARE, Vocabulary
from leanrec.features.examples import Examples
from leanrec.storage.keyindex import KeyIndex


def with_crosses(dataset: Dataset, pairs: Sequence[tuple[str, str]], most: int) -> Dataset:
    """The dataset with a field for each pair of columns, of at `most` so many combinations."""
    if not pairs:
        return dataset
    counted = [count(dataset, pair, most, None) for pair in pairs]
    index = KeyIndex.build([one.keys for one in counted], [False] * len(pairs))
    keys = np.full(index.rows, RARE)
    counts = np.zeros(index.rows)
    for at, one in enumerate(counted):
        rows = index.find_in(at, one.keys)
        keys[rows] = one.keys
        counts[rows] = one.sums[0]
        counts[index.starts[at]] = dataset.rows - one.sums[0].sum()
    schema = dataset.schema.changed(crosses=(*dataset.schema.crosses, *pairs))
    old = dataset.vocabulary

    def widened(examples: Examples) -> Examples:
        found = [
            index.find_in(at, combined(dataset, examples, one)) for at, one in enumerate(pairs)
        ]
        codes = (np.transpose(found) + len(old.keys)).astype(np.int32)
        return replace(examples, layout=schema.layout, singles=np.hstack([examples.singles, codes]))

    vocabulary = Vocabulary(
        np.concatenate([old.keys, keys]),
        np.concatenate([old.counts, counts]),
        np.concatenate([old.starts, len(old.keys) + index.starts[1:]]),
        [*old.hashed, *[True] * len(pairs)],
    )
    wide = dataset.mapped(widened)
    return replace(wide, schema=schema, vocabulary=vocabulary, valid=widened(dataset.valid))
