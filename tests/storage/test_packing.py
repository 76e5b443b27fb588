import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from leanrec.kernels.ids import bits
from leanrec.kernels.ids.hashing import MISSING
from leanrec.nn.quantized import Quantized, as_array, load_weights, shapes_of
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import UniformRows
from leanrec.storage.sparse import SparseRows
from leanrec.storage.tiered import Group, TieredRows, frame_codes, frame_of, step_codes, step_sizes
from leanrec.storage.weights import pack_weights, weights_template

KEYS = st.integers(MISSING, 2**63 - 1) | st.integers(-50, 50) | st.just(MISSING)


def reread(tree):
    return section.decode(memoryview(section.encode(tree)))


@given(
    st.lists(st.integers(0, 64).flatmap(lambda w: st.tuples(st.integers(0, 2**w - 1), st.just(w))))
)
def test_bits_round_trip(pairs):
    values, widths = (np.array([pair[at] for pair in pairs], np.uint64) for at in (0, 1))
    assert np.array_equal(bits.unpack(bits.pack(values, widths), widths), values)


@given(st.lists(st.tuples(st.sets(KEYS, max_size=40), st.booleans()), min_size=1, max_size=4), KEYS)
def test_each_key_has_a_row_of_its_own(vocabularies, other):
    keys = [np.array(sorted(known), np.int64) for known, _ in vocabularies]
    index = KeyIndex.from_state(reread(KeyIndex.build(keys, [v[1] for v in vocabularies]).state()))
    bounds = np.cumsum([0, *map(len, keys)])
    rows = np.split(index.find(np.concatenate(keys), bounds), bounds[1:-1])
    strangers = index.find(np.full(len(keys), other), np.arange(len(keys) + 1))
    for vocab, (known, lossy) in enumerate(vocabularies):
        assert sorted(rows[vocab]) == list(range(index.starts[vocab] + 1, index.starts[vocab + 1]))
        assert lossy or (strangers[vocab] == index.starts[vocab]) == (other not in known)


def test_fingerprints_are_short_and_rarely_match_a_stranger():
    random = np.random.default_rng(0)
    index = KeyIndex.build([random.integers(2**50, 2**63, 4096)], [True])
    strangers = random.integers(-(2**63) + 2, -(2**50), 2**22)
    matches = np.count_nonzero(index.find(strangers, np.array([0, 2**22])))
    assert matches < 1.4 * 2**22 / 65_536
    assert section.size(index.state()) < 2.4 * 4096


def test_consecutive_integer_keys_cost_almost_nothing():
    assert section.size(KeyIndex.build([np.arange(10**6, 10**6 + 50_000)], [False]).state()) < 200


def test_loose_fingerprints_are_shorter_and_lose_no_key():
    random = np.random.default_rng(0)
    keys = random.integers(2**50, 2**63, 4096)
    index = KeyIndex.from_state(reread(KeyIndex.build([keys], [True], loose_bits=6).state()))
    assert index.find_in(0, keys).all() and 4000 < index.rows < 4096
    strangers = index.find_in(0, random.integers(-(2**63) + 2, -(2**50), 2**16))
    assert np.count_nonzero(strangers) == pytest.approx(2**10, rel=0.15)
    assert section.size(index.state()) < 1.02 * 4096


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6])
def test_dense_integer_keys_cost_little_more_than_their_entropy(share):
    keys = np.flatnonzero(np.random.default_rng(0).random(8000) < share)
    entropy = -1000 * (share * np.log2(share) + (1 - share) * np.log2(1 - share))
    assert section.array_bytes(KeyIndex.build([keys], [False]).state()) < entropy + 40


def random_group(random, rows, width, turned):
    """Its coordinates are within reach of its steps, and the first axis of a wide one is unused."""
    frame = frame_of(frame_codes(random.normal(size=(width + 1, width)))) if turned else None
    steps = step_sizes(step_codes(random.uniform(0.7, 1, (3, width))))
    coordinates = random.uniform(-1, 1, (rows, width)).astype(np.float32)
    sizes = random.integers(7, 9, (3, width), np.uint8)
    if width > 1:
        coordinates[:, 0] = steps[:, 0] = sizes[:, 0] = 0
    tiers = random.integers(3, size=rows)
    return Group(coordinates, tiers, sizes, steps, frame, np.ones(rows), np.ones(width))


@pytest.mark.parametrize("width", [1, 2, 7, 16, 17, 33, 128])
def test_tiered_rows_decode_to_what_was_packed(width):
    random = np.random.default_rng(width)
    groups = [random_group(random, rows, width, rows > 20) for rows in (1, 37, 16)]
    state = TieredRows.pack(groups).state()
    assert len(section.encode(state)) <= section.size(TieredRows.size_template(groups))
    wanted = [
        one.coordinates if one.frame is None else one.frame[0] + one.coordinates @ one.frame[1:]
        for one in groups
    ]
    packed = TieredRows(**reread(state))
    check_rows(packed, np.concatenate(wanted), 0.03 * width**0.5)
    check_rows(packed, packed.read(np.arange(54)), 1e-4)


def coded_gaussian(sizes, weights):
    """Each row's mean squared error, when unit Gaussians get these bits."""
    values = np.random.default_rng(0).normal(size=(len(weights), len(sizes))).astype(np.float32)
    steps = step_sizes(
        step_codes(np.full((1, len(sizes)), 1.2 * (1 - 4 ** -np.mean(sizes)) ** 0.5))
    )
    tiers = np.zeros(len(values), int)
    group = Group(values, tiers, np.uint8([sizes]), steps, None, weights, np.ones(len(sizes)))
    packed = TieredRows.pack([group])
    check_rows(packed, found := packed.read(np.arange(len(values))), 1e-5)
    return np.square(found - values).mean(1)


@pytest.mark.parametrize("sizes", [[1, 0], [1, 1], [2, 2], [3, 3]])
def test_the_code_comes_within_a_decibel_of_the_rate_distortion_bound(sizes):
    """Rounding each value alone is 1.6 to 3.8 dB from it."""
    assert coded_gaussian(sizes, np.ones(6000)).mean() < 10**0.1 * 4 ** -np.mean(sizes)


def test_a_heavy_row_takes_accuracy_from_its_light_neighbours():
    errors = coded_gaussian([2, 2], np.tile([1, 1, 1, 30], 500)).reshape(-1, 4).mean(0)
    assert errors[3] < errors[:3].min() / 5


def test_rows_of_an_even_grid_still_read():
    """As format version 2 has them: -1.5 to 1.5 steps of 1, and an axis without bits."""
    state = {"groups": [[4], [1], [0]], "tiers": np.zeros(4, "u1"), "bits": np.uint8([[2, 0]])}
    state |= {"steps": np.uint8([170]), "frames": np.empty((0, 2), "f2")}
    packed = TieredRows(**state, codes=np.uint8([0b11100100]))
    check_rows(packed, np.c_[np.arange(4) - 1.5, np.zeros(4)], 0)


def check_rows(packed, wanted, error):
    """In the kernel's form and in PyTorch's."""
    rows = np.random.default_rng(0).permutation(len(wanted))
    in_pytorch = getattr(Quantized(packed), f"_{packed.kind}_torch")(torch.from_numpy(rows))
    np.testing.assert_allclose(packed.read(rows), wanted[rows], atol=error, rtol=0)
    np.testing.assert_allclose(in_pytorch, wanted[rows], atol=error, rtol=0)


@pytest.mark.parametrize(("size", "error"), [(32, 0), (16, 2e-3), (8, 2e-2)])
@pytest.mark.parametrize("width", [1, 8, 19])
def test_sparse_rows_keep_their_weights_in_place(size, error, width):
    random = np.random.default_rng(width)
    table = random.normal(size=(40, width)).astype(np.float32)
    kept = random.random(table.shape) < 0.4
    state = SparseRows.pack(table, kept, size).state()
    assert len(section.encode(state)) <= section.size(SparseRows.size_template(kept, size))
    check_rows(SparseRows(**reread(state)), table * kept, error)


@pytest.mark.parametrize(("size", "error"), [(32, 0), (16, 2e-3), (8, 2e-2)])
def test_uniform_rows_and_dense_weights(size, error):
    torch.manual_seed(0)
    table, layer = torch.randn(40, 6), torch.nn.Linear(30, 5)
    state = UniformRows.pack(table.numpy(), size).state()
    assert len(section.encode(state)) <= section.size(UniformRows.size_template(40, 6, size))
    check_rows(UniformRows(**reread(state)), table.numpy(), error)

    copy = torch.nn.Linear(30, 5, device="meta")
    state = pack_weights(list(map(as_array, layer.parameters())), size)
    assert len(section.encode(state)) <= section.size(weights_template(shapes_of(copy), size))
    load_weights(copy, reread(state))
    assert_close(copy.state_dict(), layer.state_dict(), atol=error / 10, rtol=0)
