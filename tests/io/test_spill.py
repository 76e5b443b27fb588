import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leanrec.io.spill import Narrow, SpillFile

SPANS = [0, 1, 255, 256, 65_535, 65_536, 2**30]


@given(st.lists(st.sampled_from(SPANS), min_size=1, max_size=9), st.sampled_from([0, 10**6]))
def test_narrowed_codes_come_back_as_they_were(spans, capacity):
    random = np.random.default_rng(spans)
    codes = random.integers(np.add(spans, 1), size=(50, len(spans)))
    codes[0], codes[1] = 0, spans
    codes = (codes + random.integers(2**30, size=len(spans))).astype(np.int32)
    narrow = Narrow(codes, SpillFile(capacity))
    for rows in (slice(0, 50), slice(7, 7), slice(13, 99)):
        np.testing.assert_array_equal(narrow[rows], codes[rows], strict=True)
