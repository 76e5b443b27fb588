import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from leanrec.features.cells import keys
from leanrec.kernels.data.batches import shuffled
from leanrec.kernels.ids.hashing import MISSING, PADDING, unreserved
from leanrec.kernels.ids.tally import Tally
from leanrec.ops.distinct import distinct, distinct_torch
from leanrec.ops.tables import codes

INT64 = st.integers(MISSING, 2**63 - 1)


def reference(text):
    if not text:
        return MISSING
    if re.fullmatch(r"0|-?[1-9][0-9]*", text) and MISSING < int(text) < 2**63:
        return int(text)
    if text.isascii() and text.lower() in ("true", "false"):
        text = text.lower()
    digest = xxhash.xxh64_intdigest(text.encode())
    return digest - 2**64 * (digest >= 2**63)


@given(
    st.lists(st.text(max_size=100) | st.text("-0123456789.", max_size=21) | st.integers().map(str))
)
def test_keys_follow_the_published_rule(texts):
    assert keys(pa.array(texts, pa.string())).tolist() == [reference(text) for text in texts]


def test_every_length_and_boundary_agrees_with_xxhash():
    texts = ["x" * length for length in range(200)] + [
        "TRUE",
        "False",
        "007",
        "-0",
        "-",
        "+1",
        "NA",
    ]
    texts += [str(sign * 2**63 + step) for sign in (-1, 1, 2) for step in range(-2, 3)]
    texts += [f"{'9876543210'[:n]}{end}" for n in range(10) for end in "09/:\0 \u00fa"] + [
        "0" * 8
    ] * 2
    assert keys(pa.array(texts)[1:]).tolist() == [reference(text) for text in texts[1:]]


def test_a_hash_is_moved_off_the_reserved_keys():
    assert [unreserved(key) for key in (PADDING, MISSING, 5)] == [PADDING + 2, PADDING + 3, 5]


@given(st.lists(st.lists(st.integers(-3, 3) | INT64, max_size=40), min_size=1, max_size=5))
def test_distinct(segments):
    ids = torch.tensor([key for segment in segments for key in segment], dtype=torch.int64)
    bounds = np.cumsum([0, *map(len, segments)])
    for function in (distinct, distinct_torch):
        values, starts, inverse = function(ids, bounds)
        assert torch.equal(values[inverse], ids)
        found = [sorted(part.tolist()) for part in np.split(values, starts[1:-1])]
        assert found == [sorted(set(segment)) for segment in segments]


def test_tally_numbers_keys_by_first_appearance():
    stream, tally, known = np.random.default_rng(0).integers(-9000, 9000, (4, 7000)), Tally(), {}
    for part in stream:
        before = len(known)
        numbers, firsts = tally.add(part)
        assert numbers.tolist() == [known.setdefault(key, len(known)) for key in part.tolist()]
        assert part[firsts].tolist() == list(known)[before:]
    assert tally.keys().tolist() == list(known)


@given(st.lists(INT64, max_size=30), st.integers(1, 2**31 - 1))
def test_buckets(values, size):
    values, family = torch.tensor(values, dtype=torch.int64), codes.family(3, seed=1)
    found = codes.buckets(values, family, size)
    assert torch.equal(found, codes.buckets_torch(values, family, size))
    assert ((found >= 0) & (found < size)).all()


def test_kernels_can_be_called_from_many_threads():
    texts = pa.array([f"id{number}" for number in range(5000)])
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(got, keys(texts)) for got in pool.map(keys, [texts] * 40))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_kernels_work_after_fork():
    texts = pa.array(["a", "7"])
    wanted = keys(texts).tolist()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(keys, [texts]).get(timeout=120).tolist() == wanted


@given(st.lists(INT64, max_size=30), st.integers(1, 70))
def test_uniform_codes(values, hashes):
    values, family = torch.tensor(values, dtype=torch.int64), codes.family(hashes, seed=1)
    plain = codes.uniform_torch(values, family)
    assert torch.equal(codes.uniform(values, family), plain)
    assert torch.equal(codes.uniform(values, family, torch.bfloat16), plain.bfloat16())


@pytest.mark.parametrize("span", [1, 50, 9000, 10**6, 2**31 - 1])
def test_distinct_rows_of_any_spread(span):
    ids = np.random.default_rng(span).integers(span, size=300).repeat(2).astype(np.int32)
    values, starts, inverse = distinct(torch.from_numpy(ids), np.array([0, 251, 251, 600]))
    assert (values[inverse].numpy() == ids).all()
    assert np.diff(starts).tolist() == [len(set(ids[:251])), 0, len(set(ids[251:]))]


def test_a_shuffle_has_every_row_once_and_no_order():
    keys = np.random.PCG64(0).random_raw((2, 4))
    for count in (0, 1, 2, 5, 64, 65, 100_003):
        order = shuffled(count, keys[0], 0, count)
        assert (np.sort(order) == np.arange(count)).all()
        assert (shuffled(count, keys[0], count // 3, count) == order[count // 3 :]).all()
    others = np.arange(count), np.roll(order, 1), shuffled(count, keys[1], 0, count)
    assert np.abs(np.corrcoef([order, *others])[0, 1:]).max() < 0.02
