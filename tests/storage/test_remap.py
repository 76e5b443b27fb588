import numpy as np
import pytest

from leanrec.storage.keyindex import KeyIndex


@pytest.mark.parametrize("lossy", [False, True])
def test_a_kept_key_leads_to_its_old_row_and_any_other_to_its_unseen_row(lossy):
    random = np.random.default_rng(0)
    starts = np.array([0, 40, 41, 100])
    keys = random.integers(2**62, size=100)
    kept = random.random(100) < 0.5
    index, sources = KeyIndex.remap(keys, starts, kept, [lossy] * 3)
    wanted = np.where(kept, np.arange(100), np.repeat(starts[:-1], np.diff(starts)))
    assert sources[index.find(keys, starts)].tolist() == wanted.tolist()
    assert sorted(sources) == sorted(set(wanted))
