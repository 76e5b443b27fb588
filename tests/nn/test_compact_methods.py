"""`darts`, `pq`, `robe` and `tt`, each against its definition written out plainly."""

import numpy as np
import pytest
import torch
from sklearn.metrics import pairwise_distances_argmin
from torch.testing import assert_close

import leanrec
import leanrec.nn as lnn
from leanrec.nn.methods import darts
from leanrec.nn.quantized import Quantized
from leanrec.ops.tables.codes import buckets
from leanrec.storage import section
from leanrec.storage.coded import CodedRows
from leanrec.storage.projected import ProjectedRows


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def check_equal(layer, got, wanted):
    """The vectors, and their gradients at every weight."""
    push = torch.randn_like(wanted)
    grads = (
        torch.autograd.grad(one, list(layer.parameters()), push, materialize_grads=True)
        for one in (got, wanted)
    )
    assert_close(got, wanted)
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dim", "block"), [(1, 1), (17, 9), (17, 4), (40, 19), (8, 8)])
def test_robe_reads_blocks_at_any_offset_of_one_circular_array(two_threads, dim, block):
    layer = lnn.RandomOffsetEmbedding(5 * block, dim, block=block)
    keys = torch.randint(-(2**63), 2**63 - 1, (1500,))
    turns = buckets(keys, layer.turn_family, 2 * block)
    offsets = buckets(keys, layer.row_family, 5) * block + turns // 2
    flat = layer.table.weight.flatten()
    blocks = flat[(offsets[..., None] + torch.arange(block)) % len(flat)]
    check_equal(layer, layer(keys), (blocks * (-1) ** turns[..., None]).flatten(1)[:, :dim])
    assert len(offsets.unique()) == len(flat)
    assert 0.45 < (turns % 2).float().mean() < 0.55


@pytest.mark.parametrize(
    ("count", "dim", "rank", "slices", "shape"),
    [(1, 1, 1, None, (1, 1, 1)), (200, 17, 8, None, (2, 3, 3)), (97, 33, 19, 40, (3, 3, 4))],
)
def test_tt_gives_the_rows_of_its_cores_whole_product(two_threads, count, dim, rank, slices, shape):
    layer = lnn.TensorTrainEmbedding(count, dim, rank=rank, slices=slices)
    first = layer.first.weight.view(-1, shape[0], rank)
    middle = layer.middle.weight.view(-1, rank, shape[1], rank)
    last = layer.last.weight.view(-1, shape[2], rank)
    table = torch.einsum("iar,jrbs,kcs->kijabc", first, middle, last).flatten(3).flatten(0, 2)
    ids = torch.cat([torch.arange(count), torch.randint(count, (100,))])
    check_equal(layer, layer(ids), table[ids, :dim])


@pytest.mark.parametrize(("dim", "groups", "entries"), [(1, 1, 2), (17, 5, 16), (6, 6, 256)])
def test_pq_gives_the_nearest_allowed_entries_and_learns_straight_through(
    two_threads, dim, groups, entries
):
    choices = torch.randint(1, entries + 1, (70,))
    layer = lnn.ProductQuantizedEmbedding(70, dim, groups=groups, entries=entries, choices=choices)
    table, book = layer.table.weight, layer.codebook
    parts, codes = [], []
    for group in range(groups):
        own = [column for column in range(dim) if column * groups // dim == group]
        rows, entry_rows = table[:, own].detach().double(), book[:, own].detach().double()
        allowed = [(rows[[at]], entry_rows[: choices[at]]) for at in range(70)]
        codes.append([pairwise_distances_argmin(*pair)[0] for pair in allowed])
        parts.append(book[:, own][torch.tensor(codes[-1])])
    assert layer.codes().T.tolist() == codes
    check_equal(layer, layer(torch.arange(70)), torch.cat(parts, 1) + (table - table.detach()))


def test_darts_mixes_its_sizes_by_popularity_and_then_keeps_one():
    counts, sizes = torch.tensor([0, 0, 9, 400, 400, 10**12]), [2, 7, 1]
    layer, ids = lnn.MixedSizeEmbedding(counts, 5, sizes=sizes), torch.arange(6)
    torch.nn.init.normal_(layer.controller[2].weight)
    weights = layer.size_weights()
    assert len(weights.unique(dim=0)) == 4
    assert_close(weights.sum(1), torch.ones(6))
    pairs = zip(
        layer.table.weight.split(sizes, 1), layer.projection.weight.split(sizes, 1), strict=True
    )
    each = torch.stack([vectors @ projection.T for vectors, projection in pairs], 1)
    check_equal(layer, layer(ids), (weights[..., None] * each).sum(1))
    layer.choose()
    means = weights.detach() @ torch.tensor(sizes).float()
    kept = [sizes.index(min(size for size in sizes if size + 0.25 >= mean)) for mean in means]
    assert len(set(kept)) > 1
    assert_close(layer(ids), each[ids, kept])


@pytest.mark.parametrize(
    "make",
    [
        lambda: lnn.RandomOffsetEmbedding(3, 8),
        lambda: lnn.RandomOffsetEmbedding(99, 8, block=9),
        lambda: lnn.TensorTrainEmbedding(9, 8, rank=0),
        lambda: lnn.TensorTrainEmbedding(9, 8, slices=10),
        lambda: lnn.ProductQuantizedEmbedding(9, 8, groups=9),
        lambda: lnn.ProductQuantizedEmbedding(9, 8, entries=257),
        lambda: lnn.ProductQuantizedEmbedding(9, 8, choices=torch.full((9,), 17)),
        lambda: lnn.MixedSizeEmbedding(torch.ones(9), 8, sizes=[0, 2]),
        lambda: lnn.MixedSizeEmbedding(-torch.ones(9), 8),
    ],
)
def test_senseless_layers_are_refused(make):
    with pytest.raises(ValueError, match=r"need|must"):
        make()


@pytest.mark.parametrize("row", [-1, 10])
def test_tt_refuses_an_id_that_it_does_not_have(row):
    with pytest.raises(IndexError):
        lnn.TensorTrainEmbedding(10, 4)(torch.tensor([3, row]))


def coded(bits):
    random = np.random.default_rng(0)
    frequent = random.random(50) < 0.3
    codes = random.integers(np.where(frequent, 32, 4)[:, None], size=(50, 3))
    book = random.normal(size=(32, 7)).astype(np.float32)
    parts = [book[codes[:, 0], :3], book[codes[:, 1], 3:5], book[codes[:, 2], 5:]]
    template = CodedRows.size_template(frequent, 3, [2, 5], 7, bits)
    return CodedRows.pack(codes, frequent, [2, 5], book, bits), template, np.hstack(parts)


def projected(bits):
    random = np.random.default_rng(0)
    choices = random.integers(3, size=50)
    table, lines = (random.normal(size=shape).astype(np.float32) for shape in ((50, 7), (7, 19)))
    owns = [slice(0, 4), slice(4, 6), slice(6, 7)]
    wanted = [row[owns[at]] @ lines[owns[at]] for row, at in zip(table, choices, strict=True)]
    template = ProjectedRows.size_template([4, 2, 1], choices, 19, bits)
    return ProjectedRows.pack([4, 2, 1], choices, table, lines, bits), template, np.array(wanted)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.1), (16, 0.01), (32, 1e-5)])
@pytest.mark.parametrize("make", [coded, projected])
def test_packed_tables_keep_their_rows_within_their_claimed_bytes(make, bits, error):
    packed, template, wanted = make(bits)
    data = section.encode(packed.state())
    loaded = type(packed)(**section.decode(memoryview(data)))
    assert 0.9 * section.size(template) < len(data) <= section.size(template)
    rows = np.random.default_rng(0).permutation(50)
    np.testing.assert_allclose(loaded.read(rows), wanted[rows], atol=error)
    in_torch = getattr(Quantized(loaded), f"_{loaded.kind}_torch")(torch.from_numpy(rows))
    np.testing.assert_allclose(in_torch, loaded.read(rows), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "name", "change"),
    [
        (coded, "bits", lambda _: [2, 6]),
        (coded, "groups", lambda _: 8),
        (coded, "frequent", lambda flags: flags + 1),
        (coded, "codes", lambda codes: codes[:-1]),
        (projected, "sizes", lambda _: [8, 0, -1]),
        (projected, "choices", lambda choices: choices + 1),
        (projected, "values", lambda values: values[:-1]),
        (projected, "projections", lambda lines: lines[:-1]),
    ],
)
def test_a_packed_table_that_would_be_read_out_of_bounds_is_refused(make, name, change):
    packed = make(8)[0]
    state = packed.state()
    with pytest.raises(ValueError):
        type(packed)(**state | {name: change(state[name])})


@pytest.fixture(scope="module")
def skewed():
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, 20_000) % 9973
    return {"label": random.random(20_000) < 0.1 + 0.8 * (ids % 2), "id": ids}


@pytest.mark.parametrize("name", ["darts", "pq", "tt"])
def test_a_tight_budget_goes_to_the_most_frequent_ids(quick, skewed, name):
    model = quick(skewed, embedding=name, model="fm", hidden=None, dim=4, budget=1900, epochs=2)
    assert 1500 < model.nbytes <= 1900
    result = model.evaluate({"label": np.arange(1, 31) % 2, "id": range(1, 31)})
    assert result["auc"] > 0.95
    repeated = np.sum(np.bincount(skewed["id"]) > 1)
    assert 100 < model.inspect()["columns"]["id"]["ids"] < 0.8 * repeated
    assert model.inspect()["engine"] == ("torch" if name == "tt" else "kernel")


def test_pq_gives_rare_ids_fewer_entries(quick, skewed):
    model = quick(skewed, embedding="pq:groups=1,entries=8,rare_entries=2,frequent=0.1", epochs=2)
    ids, counts = np.unique(skewed["id"], return_counts=True)
    rare = ids[(counts == 4) & (ids > 500)]
    assert len(rare) > 20
    assert len(np.unique(model.embeddings("id", rare), axis=0)) == 2
    assert 2 < len(np.unique(model.embeddings("id", ids[counts > 20]), axis=0)) <= 8


def test_the_controller_of_darts_follows_the_held_out_rows_alone(quick, log, fresh, monkeypatch):
    found, preferred = [], darts.MixedSizeEmbedding.preferred
    monkeypatch.setattr(
        darts.MixedSizeEmbedding,
        "preferred",
        lambda self: found.append(self.size_weights()) or preferred(self),
    )
    flipped = fresh.set_column(0, "label", [~np.array(fresh["label"])])
    for valid in (fresh, flipped):
        quick(log[:2000], embedding="darts", valid=valid, epochs=2)
    monkeypatch.setattr(darts, "_train_controller", lambda *_: None)
    quick(log[:2000], embedding="darts", valid=fresh, epochs=2)
    honest, misled, untaught = found
    assert (honest - misled).abs().max() > 0.2
    assert (untaught == 0.25).all()


def test_budgets_that_give_pq_the_same_shapes_do_not_share_a_fit(log, fresh):
    options = {"label": "label", "valid": fresh, "model": "fm", "dim": 8, "l2": 3e-4, "epochs": 1}
    options |= {"quiet": True}
    result = leanrec.compare(log, embeddings="pq", budgets=[1800, 2200], test=fresh, **options)
    for compared in result["models"]:
        alone = leanrec.train(log, embedding="pq", budget=compared["budget"], **options)
        assert compared["auc"] == pytest.approx(alone.evaluate(fresh)["auc"], abs=1e-9)
    assert len(result["models"]) == 2


def test_robe_goes_on_learning(quick, log, fresh, tmp_path):
    options = {"embedding": "robe", "budget": "8KB", "checkpoint": tmp_path / "state"}
    before = quick(log[:1000], **options).evaluate(fresh)["auc"]
    updated = leanrec.update(tmp_path / "state", log[1000:], quiet=True)
    assert updated.nbytes <= 8000 and updated.evaluate(fresh)["auc"] > before + 0.02
