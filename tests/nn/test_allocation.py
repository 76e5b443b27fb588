import numpy as np
import pytest

from leanrec.nn.allocation import allocate, share
from leanrec.nn.tiers import Table, design
from leanrec.storage.tiered import TieredRows


def table(values, weights):
    width, keys = values.shape[1], np.arange(len(values) - 1)
    return Table(values.astype("f4"), weights.astype("f4"), np.eye(width, dtype="f4"), keys, False)


def best(table, price):
    return share(table, design(table, price), price)


def packed(share):
    return TieredRows.pack([share.group(np.arange(len(share.kept)))])


@pytest.fixture
def uneven():
    random = np.random.default_rng(0)
    return table(random.normal(size=(3000, 8)), np.repeat([100, 1, 0.0001], 1000))


def test_heavy_rows_get_more_bits_and_idle_rows_lose_their_keys(uneven):
    result = best(uneven, price=0.05)
    bits = packed(result).row_bits()
    assert bits[result.kept < 1000].mean() > bits[result.kept >= 1000].mean() + 16
    assert np.count_nonzero(result.kept < 2000) > 1950
    assert result.kept.max() < 2000


def test_the_damage_that_it_reports_is_that_of_the_packed_rows(uneven):
    result = best(uneven, price=0.05)
    found = packed(result).read(np.arange(len(result.kept)))
    rows = np.tile(found[0], (3000, 1))
    rows[result.kept] = found
    damage = uneven.weights @ np.square(rows - uneven.values).sum(1) / 2
    assert result.damage == pytest.approx(damage, rel=0.1)


def test_rows_that_lie_in_a_plane_pay_for_two_axes():
    random = np.random.default_rng(0)
    flat = table(random.normal(size=(2000, 2)) @ random.normal(size=(2, 16)), np.ones(2000))
    assert np.flatnonzero(design(flat, price=0.01).tiers.steps.any(0)).tolist() == [0, 1]


def test_a_budget_is_filled_and_never_passed(uneven):
    def size(shares):
        return 20 + int(shares[0].design.tiers.bits.sum(1)[shares[0].tiers].sum()) // 8

    for budget in (1500, 4000, 9000):
        assert 0.98 * budget < size(allocate([uneven], size, budget, tolerance=1e-3)) <= budget
    assert allocate([uneven], size, 10, tolerance=1e-3) is None
    assert 400 < allocate([uneven], size, np.inf, tolerance=500)[0].damage < 600


def test_a_few_outliers_are_not_cut_short():
    values = np.random.default_rng(0).standard_t(3, size=(3000, 4))
    result = best(table(values, np.ones(3000)), price=1e-3)
    errors = packed(result).read(np.arange(len(result.kept))) - values[result.kept]
    assert np.abs(values).max() > 20 and np.abs(errors).max() < 2
