import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanrec.storage import entropy

RUNS = st.lists(st.tuples(st.binary(min_size=1, max_size=3), st.integers(1, 400)), max_size=8)


@given(RUNS)
def test_whatever_is_shrunk_expands_again(runs):
    data = b"".join(piece * times for piece, times in runs)
    shrunk = entropy.shrink(data)
    assert shrunk == data or (
        len(shrunk) < len(data) and entropy.expand(memoryview(shrunk), len(data)) == data
    )


@pytest.mark.parametrize("shares", [[0.97, 0.03], [0.7, 0.2, 0.07, 0.03]])
def test_skewed_symbols_cost_little_more_than_their_entropy(shares):
    data = np.random.default_rng(0).choice(len(shares), 5000, p=shares).astype(np.uint8)
    counts = np.bincount(data)
    shrunk = entropy.shrink(data.tobytes())
    assert len(shrunk) < -counts @ np.log2(counts / len(data)) / 8 + 25
    assert entropy.expand(memoryview(shrunk), len(data)) == data.tobytes()


def test_a_code_cannot_claim_a_long_array():
    with pytest.raises(ValueError, match="too long"):
        entropy.expand(memoryview(b"\x07\x00"), 2**30)


def test_the_dictionary_is_the_one_that_files_were_written_with():
    assert hashlib.sha256(entropy._PHRASES).hexdigest()[:16] == "71a7ae075c3bfb76"
