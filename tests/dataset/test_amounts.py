"""Columns that are mostly 0, and otherwise hold sums."""

import numpy as np
import pytest

from leanrec.dataset.infer.amounts import LabelCounts, is_quantity

SUMS = np.unique(np.random.default_rng(0).lognormal(8, 1, 100).astype(int))
SPECIAL = SUMS[10:40:6]


def spiked(rows, seed):
    """The label rises with the sum, and a few exact low sums are nearly always positive."""
    random = np.random.default_rng(seed)
    sums = random.choice(SUMS, rows) * (random.random(rows) < 0.25)
    probs = np.where(np.isin(sums, SPECIAL) | (sums > SUMS[60]), 0.95, 0.1)
    return {"x": sums, "label": random.random(rows) < probs}


@pytest.mark.parametrize("options", [{}, {"numeric": "x"}])
def test_both_the_order_and_the_exact_values_are_learned(quick, options):
    model = quick(spiked(20_000, 1), model="lr", l2=1e-5, **options)
    assert model.roles == {"x": "numeric"}
    assert model.predict({"x": SPECIAL}).min() > 0.7
    assert model.predict({"x": SUMS[13:40:6]}).max() < 0.3
    assert model.predict({"x": [*(SUMS[70:] + 1), 10**7]}).min() > 0.7


@pytest.mark.parametrize("ids", ["dense", "clustered", "scattered", "long"])
def test_ids_in_which_0_stands_for_none_stay_ids(ids):
    random = np.random.default_rng(0)
    values = {
        "dense": np.arange(1, 101),
        "clustered": np.unique(1 + (1000 * random.random(250) ** 3).astype(int)),
        "scattered": np.sort(random.choice(10**6, 100, replace=False)),
        "long": 10**7 + SUMS,
    }[ids]
    counts = np.r_[9000, random.integers(20, 200, len(values))]
    label_counts = LabelCounts(counts, random.binomial(counts, random.random(len(counts)))[None])
    assert not is_quantity("shop", np.r_[0.0, values], label_counts)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_amount", [False, True])
def test_hashed_ids_with_a_long_tail_are_told_from_amounts_that_recur(seed, is_amount):
    random = np.random.default_rng(seed)
    ranks = np.exp(random.random(200_000) * np.log(10**6)).astype(int)
    ids, places, counts = np.unique(ranks, return_inverse=True, return_counts=True)
    values = random.choice(10**7, len(ids), replace=False).astype(float)
    effects = (values / 10**7 - 0.5) if is_amount else 0.2 * random.normal(size=len(ids))
    clicks = random.random(len(ranks)) < 1 / (1 + np.exp(1.3 - effects[places]))
    label_counts = LabelCounts(counts, np.bincount(places, clicks)[None])
    assert is_quantity("c1", values, label_counts) == is_amount
