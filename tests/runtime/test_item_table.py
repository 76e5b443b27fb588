import numpy as np
import pytest

from leanrec.features.examples import Ragged
from leanrec.runtime.recommending.item_table import ItemTable


@pytest.mark.parametrize(
    ("items", "dim", "askers", "k"),
    [(1, 1, 1, 3), (17, 0, 7, 5), (50, 7, 13, 60), (9000, 33, 2, 20), (3000, 64, 41, 7)],
)
def test_the_lists_are_those_of_a_full_sort(two_threads, items, dim, askers, k):
    random = np.random.default_rng(items)
    matrix = random.standard_normal((items, dim), np.float32)
    matrix[items // 2 :] = matrix[: items - items // 2]  # so that scores tie
    table = ItemTable(items, dim, matrix.__getitem__)
    biases = random.integers(3, size=(2, items)).astype(np.float32)
    lines = random.integers(2, size=askers)
    vectors = random.standard_normal((askers, dim), np.float32)
    queries = table.queries(vectors, lines, table.padded(biases))
    every = Ragged.of(np.tile(np.arange(items), askers), np.full(askers, items))
    scores = table.scores(queries, every).reshape(askers, items)
    np.testing.assert_allclose(scores, vectors @ matrix.T + biases[lines], atol=0.05 * dim**0.5)

    allowed = random.random(items) < 0.8
    seen = every.where(random.random(len(every.items)) < 0.3)
    marks = Ragged(scores[:, 0].copy(), np.arange(askers + 1))
    best = table.best(queries, k, seen, allowed, marks)
    for asker, own in enumerate(scores):
        open_items = np.setdiff1d(np.flatnonzero(allowed), seen.at(asker))
        wanted = open_items[np.argsort(-own[open_items], kind="stable")][:k]
        given = best.items[asker] >= 0
        assert best.items[asker, given].tolist() == wanted.tolist()
        assert best.scores[asker, given].tolist() == own[wanted].tolist()
        assert best.leads[asker] == np.sign(own[0] - own).sum()
