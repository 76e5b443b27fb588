"""What the program around leanrec has set in PyTorch changes no result."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import leanrec
from leanrec.host.torch_defaults import usual_defaults
from leanrec.ops import hardware


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


HOSTS = {
    "float64": partial(default_dtype, torch.float64),
    "float16": partial(default_dtype, torch.float16),
    "meta": partial(default_device, "meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
}
METHODS = {
    "user": "dhe:hashes=16,width=8,depth=2,frequent=20,imitate=10,code=gaussian",
    "item": "residual",
    "price": "pep",
}


def settings():
    return (
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
    )


@pytest.fixture(scope="module")
def results(quick, log, fresh, tmp_path_factory):
    """Gives what each part of the interface gives, and the results under PyTorch's defaults."""

    def run():
        folder, rows = tmp_path_factory.mktemp("host"), log[:1500]
        short = {"epochs": 1, "budget": "12KB", "batch_size": 256}
        first = quick(rows, **short, checkpoint=folder / "state")
        updated = leanrec.update(folder / "state", log[1500:2500], quiet=True)
        attending = {"model": "din", "history": "history:item", "group": "user"}
        quick(rows, **short, **attending, columns=METHODS, out=folder / "m")
        mixed = leanrec.load(folder / "m")
        events = quick(rows, None, user="user", item="item", model="gmf", hidden=None, **short)
        options = {
            "model": "dcn",
            "dim": 4,
            "l2": 1e-3,
            "epochs": 1,
            "batch_size": 256,
            "quiet": True,
        }
        compared = leanrec.compare(rows, "label", budgets="30KB", embeddings="hash", **options)
        return {
            "batches": [model.predict(fresh).tolist() for model in (first, updated, mixed)],
            "rows": [model.predict(fresh[:2].to_pylist()).tolist() for model in (first, mixed)],
            "embeddings": mixed.embeddings("user", ["u1", "new"]).tolist(),
            "recommendations": events.recommend("u1", 3),
            "comparison": compared["models"][0]["log_loss"],
        }

    return run, run()


@pytest.mark.parametrize(
    ("default", "mode"),
    [("float64", "no_grad"), ("float16", "inference_mode"), ("meta", "autocast")],
)
def test_results_are_the_same_to_the_last_digit(results, default, mode):
    run, wanted = results
    with HOSTS[default](), HOSTS[mode]():
        before = settings()
        assert run() == wanted
        assert settings() == before


def test_an_export_is_the_same_under_all_of_them_at_once(quick, log, fresh, tmp_path):
    model = quick(log[:1500], epochs=1, budget="8KB", columns={"user": METHODS["user"]})
    with HOSTS["float16"](), HOSTS["meta"](), HOSTS["inference_mode"](), HOSTS["autocast"]():
        model.export(tmp_path / "a.onnx")
    scores = leanrec.load(tmp_path / "a.onnx").predict(fresh)
    assert scores == pytest.approx(model.predict(fresh), abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_threads_keep_the_default_type(dtype):
    def made():
        whole = torch.tensor([1, 100_003])
        return [torch.ones(1), torch.tensor(0.1), torch.full((1,), 0.1), whole / 3, whole * 0.1]

    wanted = made()
    with default_dtype(dtype), usual_defaults(), ThreadPoolExecutor(1) as other:
        assert {tensor.dtype for tensor in other.submit(made).result()} == {dtype}
        torch.testing.assert_close(made(), wanted, rtol=0, atol=0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(300, 8, padding_idx=0), nn.Linear(8, 1))


def loss(net, batch):
    return nn.functional.mse_loss(net(batch[0]), batch[1])


def compressed(net, host=nullcontext):
    batches = [(torch.arange(300), torch.ones(300, 1))]
    with host():
        leanrec.compress(net, "3KB", batches, loss)
    return net


@pytest.mark.parametrize("host", HOSTS)
def test_compress_and_restore_give_the_same_tables(host):
    wanted, ids, fresh = compressed(network()), torch.arange(300), network()
    net = compressed(network(), HOSTS[host])
    with HOSTS[host]():
        restored = leanrec.restore(fresh, net.state_dict())
        vectors = restored[0](ids)
    assert torch.equal(vectors, wanted[0](ids))
    assert torch.equal(restored(ids), wanted(ids))


def test_compress_takes_weights_and_batches_made_in_inference_mode():
    wanted, ids = compressed(network()), torch.arange(300)
    with torch.inference_mode():
        assert torch.equal(compressed(network())(ids), wanted(ids))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_compressed_network_changes_type_and_its_tables_stay_packed(dtype):
    net, ids = compressed(network()), torch.arange(300)
    cast = copy.deepcopy(net).to(dtype)
    assert torch.equal(cast[0](ids), net[0](ids).to(dtype))
    assert cast(ids).dtype == cast[0].weight.dtype == dtype
    assert torch.equal(leanrec.restore(network().to(dtype), cast.state_dict())(ids), cast(ids))
    assert torch.equal(cast.float()[0](ids), net[0](ids))


def test_training_where_pytorch_has_no_onednn(quick, log, fresh, monkeypatch):
    """As on Apple's M2, which has bfloat16."""
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.setattr(hardware, "has_bfloat16", hardware.has_bfloat16.__wrapped__)
    scores = quick(log[:3000], embedding="table").predict(fresh)
    assert np.corrcoef(scores, fresh["label"])[0, 1] > 0.4
