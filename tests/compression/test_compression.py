import copy

import pytest
import torch
from torch import nn

import leanrec


class Shop(nn.Module):
    """Only the first 50 users matter much. `again` is tied to `items`, and `tags` is a bag."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(3000, 16), nn.Embedding(500, 16, padding_idx=0)
        self.inner = nn.ModuleDict(
            {"tags": nn.EmbeddingBag(400, 8, mode="sum", include_last_offset=True)}
        )
        self.again, self.out = nn.Embedding(500, 16), nn.Linear(8, 1)
        self.again.weight = self.items.weight

    def forward(self, users, items, tags, offsets):
        bag = self.inner["tags"]
        pooled = bag(
            input=tags,
            offsets=offsets,
            per_sample_weights=torch.ones(len(tags), dtype=bag.weight.dtype),
        )
        both = self.items(items) + 0.1 * self.again(items.flip(0))
        return (self.users(users) * both).mean(1) + 0.01 * self.out(pooled)[:, 0]


def batch():
    users = torch.where(
        torch.rand(256) < 0.9, torch.randint(50, (256,)), torch.randint(3000, (256,))
    )
    return users, torch.randint(500, (256,)), torch.randint(400, (512,)), torch.arange(257) * 2


def loss(net, rows):
    return nn.functional.mse_loss(net(*rows), torch.ones(256))


@pytest.fixture
def shop():
    torch.manual_seed(0)
    return Shop(), [batch() for _ in range(40)]


def test_tables_shrink_to_the_budget_and_reload_without_the_originals(shop, tmp_path):
    (net, batches), rows = shop, batch()
    before = net(*rows)
    report = leanrec.compress(net, "20KB", iter(batches), loss)
    assert net.training and not any(
        isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules()
    )
    assert 19_000 < report.bytes_after <= 20_000 and report.bytes_before == 4 * (3500 * 16 + 3200)
    assert [table.modules for table in report.tables] == [
        ("users",),
        ("items", "again"),
        ("inner.tags",),
    ]
    assert "items, again" in str(report)
    assert (
        sum(tensor.nbytes for tensor in (*net.parameters(), *net.buffers()))
        < report.bytes_before / 5
    )
    assert (net(*rows) - before).std() < 0.2 * before.std()
    assert not net.items(torch.tensor([[0]])).any()

    torch.save(net.state_dict(), tmp_path / "net.pt")
    with torch.device("meta"):
        fresh = Shop()
    assert torch.equal(leanrec.restore(fresh, tmp_path / "net.pt")(*rows), net(*rows))
    assert fresh.items.source is fresh.again.source
    assert torch.equal(copy.deepcopy(net)(*rows), net(*rows))
    with pytest.raises(IndexError, match="users has no row 3000"):
        net.users(torch.tensor([3000]))


def test_bytes_go_to_the_tables_and_rows_that_the_loss_needs(shop):
    net, batches = shop
    exact = net.users.weight.detach().clone()
    users, items, tags = leanrec.compress(net, 12_000, batches, loss).tables
    assert items.bytes_after / items.rows > 5 * tags.bytes_after / tags.rows
    errors = (net.users(torch.arange(users.rows)) - exact).square().mean(1)
    assert errors[:50].mean() < errors[50:].mean() / 10


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_pool_as_pytorchs_do(mode):
    torch.manual_seed(0)
    net, ids = (
        nn.Sequential(nn.EmbeddingBag(30, 4, mode=mode, padding_idx=2)),
        torch.randint(6, (50, 3)),
    )
    before = net(ids)
    leanrec.compress(net, "5KB", [ids], lambda net, ids: net(ids).square().sum())
    torch.testing.assert_close(net(ids), before, atol=0.05, rtol=0)


def tied_to_output(net):
    net.out.weight = net.items.weight


@pytest.mark.parametrize(
    ("change", "budget", "own_loss", "message"),
    [
        (None, 100, loss, "smallest budget"),
        (
            None,
            9000,
            lambda net, rows: loss(net, rows) + net.users.weight.norm(),
            r"users\.weight directly",
        ),
        (
            None,
            9000,
            lambda net, rows: (torch.ones(1, 500) @ net.items.weight).sum(),
            r"items\.weight",
        ),
        (None, 9000, lambda net, rows: net(*rows), "one finite number"),
        (None, 9000, lambda net, rows: loss(net, rows).detach(), "no gradient"),
        (tied_to_output, 9000, loss, r"also out\.weight"),
    ],
)
def test_a_failure_is_clear_and_leaves_the_model_as_it_was(shop, change, budget, own_loss, message):
    net, batches = shop
    if change:
        change(net)
    modules, state = list(net.modules()), copy.deepcopy(net.state_dict())
    with pytest.raises(leanrec.LeanRecError, match=message):
        leanrec.compress(net, budget, batches, own_loss)
    assert list(net.modules()) == modules and net.training
    assert all(torch.equal(state[name], value) for name, value in net.state_dict().items())
    assert all(weight.grad is None for weight in net.parameters())


def test_nothing_to_compress_and_exclusions(shop):
    net, batches = shop
    with pytest.raises(leanrec.OptionError, match=r"no nn\.Embedding"):
        leanrec.compress(nn.Linear(2, 2), "1KB", batches, loss)
    report = leanrec.compress(net, "9KB", batches, loss, exclude=["again", "inner"])
    assert [table.modules for table in report.tables] == [("users",)]


def test_hooks_keep_their_keywords_and_their_handles():
    def shifted(module, args, kwargs):
        return (), {"input": kwargs["input"] + 1}

    def loss(net, ids):
        return net[0](input=ids).square().mean()

    torch.manual_seed(0)
    net, ids, calls = nn.Sequential(nn.Embedding(100, 4)), torch.arange(99), []
    net[0].register_forward_pre_hook(shifted, with_kwargs=True)
    net[0].register_forward_hook(lambda *_: calls.append(1), always_call=True)
    doubling = net[0].register_forward_hook(lambda m, a, k, out: 2 * out, with_kwargs=True)
    wanted = net[0].weight.detach()[1:]
    leanrec.compress(net, "4KB", [ids], loss)
    assert torch.allclose(net[0](input=ids), 2 * wanted, atol=0.2)
    doubling.remove()
    assert torch.allclose(net[0](input=ids), wanted, atol=0.1)
    calls.clear()
    with pytest.raises(IndexError):
        net[0](input=ids + 1)
    assert calls == [1]
