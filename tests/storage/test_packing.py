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
from leanrec.storage.tiered import Group, TieredRows, step_codes, step_sizes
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


def random_group(random, rows, width, turned):
    sizes = random.integers(0, 9, (3, width)).astype(np.uint8)
    frame = random.normal(size=(width + 1, width)).astype(np.float16) if turned else None
    steps = step_sizes(step_codes(random.uniform(0.02, 0.3, (3, width))))
    coordinates = random.normal(size=(rows, width)).astype(np.float32)
    return Group(coordinates, random.integers(3, size=rows), sizes, steps, frame)


def nearest(group):
    """Each coordinate's nearest level, found by trying them all."""
    levels = 2 ** group.bits[group.tiers][..., None].astype(int)
    grid = (np.minimum(np.arange(256), levels - 1) - (levels - 1) / 2) * group.steps[group.tiers][
        ..., None
    ]
    best = np.abs(grid - group.coordinates[..., None]).argmin(2)[..., None]
    rounded = np.take_along_axis(grid, best, 2)[..., 0]
    return rounded if group.frame is None else group.frame[0] + rounded @ group.frame[1:]


def test_tiered_rows_decode_to_the_nearest_levels():
    for width in range(1, 129):
        random = np.random.default_rng(width)
        groups = [random_group(random, rows, width, rows > 20) for rows in (1, 37, 16)]
        state = TieredRows.pack(groups).state()
        assert len(section.encode(state)) <= section.size(TieredRows.size_template(groups))
        wanted = np.concatenate([nearest(group) for group in groups])
        check_rows(TieredRows(**reread(state)), wanted, 5e-4)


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
