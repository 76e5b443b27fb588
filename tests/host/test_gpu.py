"""The CUDA path, on a real GPU or else on the pretend one of `conftest.py`."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import leanrec
from leanrec.backbones import Network
from leanrec.training.trainer import Trainer

RECIPES = {
    "adaptive": {"model": "deepfm", "counter": "user:item"},
    "table": {"model": "din", "history": "history:item"},
    "hash": {"model": "fm", "hidden": None},
    "bloom": {"model": "mlp"},
    "hashemb": {"model": "pnn"},
    "hybrid": {"model": "dcn"},
    "qr": {"model": "autoint"},
    "darts": {"model": "deepfm"},
    "pq": {"model": "fm", "hidden": None},
    "robe": {"model": "mlp"},
    "tt": {"model": "deepfm"},
    "magnitude": {"model": "wide-deep"},
    "pep": {"model": "lr", "dim": None, "hidden": None},
    "local": {"model": "wide-deep", "dim": None},
    "residual": {"model": "mlp", "history": "history:item"},
    "dhe:hashes=32,width=16,depth=2,frequent=100,imitate=20": {"model": "deepfm"},
    "auto": {"columns": {"user": "hash", "item": "table"}},
}


@pytest.mark.parametrize(
    "breach",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([here, there.view(-1)]),
        lambda there, here: (there * 2).numpy(),
        lambda there, here: np.asarray(there.detach()),
        lambda there, here: here[there.long()],
        lambda there, here: there.__setitem__(here.long(), here),
        lambda there, here: nn.Linear(2, 2).cuda()(here),
        lambda there, here: there.new_zeros(2) * there.cpu(),
    ],
)
def test_the_pretend_gpu_has_the_rules_of_cuda(pretend_gpu, breach):
    there, here = torch.ones(2, device="cuda"), torch.ones(2)
    assert (there + here.to(there.device) * here.sum())[here.long()].cpu().numpy().sum() == 6
    with pytest.raises(RuntimeError, match="pretend GPU"):
        breach(there, here)
    assert pretend_gpu.breaches.pop()


def test_it_catches_batches_that_are_left_on_the_cpu(pretend_gpu, quick, log, monkeypatch):
    monkeypatch.setattr(Network, "device", torch.device("cpu"))
    with pytest.raises(RuntimeError):
        quick(log[:1000], embedding="table")
    assert pretend_gpu.breaches.pop()


def check_scores(model, rows, folder):
    """The model has learned, and scores as it does on the CPU."""
    model.save(folder / "model")
    scores = model.predict(rows)
    assert roc_auc_score(rows["label"], scores) > 0.7
    assert scores == pytest.approx(leanrec.load(folder / "model", "cpu").predict(rows), abs=1e-4)
    assert model.predict(rows[:2].to_pylist()) == pytest.approx(scores[:2], abs=1e-4)


@pytest.mark.parametrize("embedding", RECIPES)
def test_methods_and_backbones(gpu, quick, log, fresh, tmp_path, embedding):
    options = {"budget": "12KB", "epochs": 3, "batch_size": 256} | RECIPES[embedding]
    model = quick(log[:4000], valid=fresh[:500], embedding=embedding, **options)
    assert gpu.calls > 1000
    check_scores(model, fresh, tmp_path)
    assert len(model.embeddings("user", ["u1", "new"])) == 2
    assert model.inspect()["bytes"] <= 12_000


def test_a_checkpoint_resumes_and_updates(gpu, quick, log, fresh, tmp_path, monkeypatch):
    options = {"budget": "8KB", "batch_size": 256, "checkpoint": tmp_path / "state"}
    step, steps = Trainer.step, iter(range(30, -1, -1))

    def interrupted(*arguments):
        if not next(steps):
            raise KeyboardInterrupt
        step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", interrupted)
        quick(log[:4000], **options)
    check_scores(quick(log[:4000], **options), fresh, tmp_path)
    check_scores(leanrec.update(tmp_path / "state", log[4000:6000], quiet=True), fresh, tmp_path)


@pytest.mark.parametrize("backbone", ["gmf", "din", "auto"])
def test_events(gpu, quick, tmp_path, backbone):
    events = [{"user": n % 40, "item": n * n % 13 * 2 + n % 2, "at": n} for n in range(400)]
    items = [{"item": item, "kind": "ab"[item % 2]} for item in range(26)]
    options = {"user": "user", "item": "item", "items": items, "model": backbone, "hidden": None}
    model = quick(events, None, **options, batch_size=256, out=tmp_path / "model")
    best, wanted = (
        one.recommend([0, 1], 3) for one in (model, leanrec.load(tmp_path / "model", "cpu"))
    )
    assert [row["score"] for row in best] == pytest.approx([r["score"] for r in wanted], abs=1e-3)
    assert model.evaluate(events)["auc"] > 0.6


def test_compress_and_restore(gpu):
    def make():
        return nn.Sequential(nn.Embedding(300, 8, padding_idx=0), nn.Linear(8, 1)).cuda()

    torch.manual_seed(0)
    net, ids = make(), torch.arange(300).cuda()
    before = net(ids)
    leanrec.compress(net, "4KB", [ids], lambda net, ids: net(ids).square().mean())
    assert net(ids).is_cuda and (net(ids) - before).abs().max() < 0.1
    assert torch.equal(leanrec.restore(make(), net.state_dict())(ids), net(ids))
    assert torch.allclose(net(ids).cpu(), net.cpu()(ids.cpu()), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda", None])
def test_a_pickle_keeps_its_device(gpu, model, fresh, tmp_path, device):
    model.save(tmp_path / "model")
    copy = pickle.loads(pickle.dumps(leanrec.load(tmp_path / "model", device)))
    gpu.calls = 0
    copy.predict(fresh[:10])
    assert bool(gpu.calls) == (device == "cuda")


def test_a_pickle_from_a_gpu_scores_where_there_is_none(gpu, model, fresh, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    data = pickle.dumps(leanrec.load(tmp_path / "model", "cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert np.array_equal(pickle.loads(data).predict(fresh), model.predict(fresh))


def test_several_outputs_side_tables_and_the_search(gpu, log, fresh, tmp_path):
    def rows(table):
        size = np.digitize(table["price"], [0.5, 2]) + (np.array(table["item"]) % 2)
        return table.append_column("size", [np.take(list("abcd"), size)])

    items = {"item": np.arange(60), "odd": np.arange(60) % 2, "shelf": np.arange(60) % 7}
    options = {"join": items, "fold": "shelf", "epochs": 3, "batch_size": 256, "l2": 1e-3}
    model = leanrec.train(rows(log[:3000]), "label,size", budget="12KB", quiet=True, **options)
    assert gpu.calls > 1000
    found = model.evaluate(rows(fresh))["labels"]
    assert found["label"]["auc"] > 0.7 and found["size"]["accuracy"] > 0.7
    model.save(tmp_path / "model")
    there = leanrec.load(tmp_path / "model", "cuda")
    assert there.predict(fresh) == pytest.approx(model.predict(fresh), abs=1e-4)
