"""A pretend GPU, on which leanrec takes its CUDA path though the machine has none.

The tensors stay on the CPU. Those that were sent to `cuda` say that they are there, and are held to
CUDA's rules: no operation mixes them with the others, and NumPy cannot read them. So this finds a
missing `.to()` or `.cpu()`. It says nothing of CUDA's own arithmetic, or of its speed.
"""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanrec.host.torch_internals import tree_leaves

GPU = torch.device("cuda", 0)
PROPERTIES = {"device": GPU, "is_cpu": False, "is_cuda": True}
MAY_MIX = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "_parse_to"}


def tensors_in(*values):
    flat = tree_leaves([list(value) if isinstance(value, tuple) else value for value in values])
    return [value for value in flat if isinstance(value, Tensor) and not value.is_meta]


def on_gpu(tensor):
    """The mark is on the storage, so that views and `.data` have it too."""
    return hasattr(tensor.untyped_storage(), "on_pretend_gpu")


def on_cpu(tensor):
    """CUDA takes a CPU tensor of no dimensions as a plain number."""
    return tensor.dim() > 0 and not on_gpu(tensor)


def placed(result, inputs=()):
    """`result`, with each of its new tensors on the GPU."""
    for tensor in tensors_in(result):
        if not any(tensor is given for given in inputs):
            tensor.untyped_storage().on_pretend_gpu = True
    return result


def is_device(value):
    return isinstance(value, str | torch.device)


class PretendGpu(TorchFunctionMode):
    """`breaches` lists every broken rule, even if the error was caught. `calls` counts its work."""

    def __init__(self):
        super().__init__()
        self.breaches = []
        self.calls = 0

    def refuse(self, breach):
        self.breaches.append(breach)
        raise RuntimeError(f"pretend GPU: {breach}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            return self.access(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self.index(function, *args)
        if name in MAY_MIX:
            return function(*args, **kwargs)
        inputs = tensors_in(args, kwargs)
        to_gpu = any(map(on_gpu, inputs))
        if to_gpu and name in ("numpy", "__array__"):
            self.refuse("NumPy cannot read a tensor on the GPU")
        if to_gpu and any(map(on_cpu, inputs)) and name not in ("tensor", "as_tensor"):
            self.refuse(f"{name} mixes devices")
        if kwargs.get("device") is not None:
            to_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs = kwargs | {"device": "cpu"} if to_gpu else kwargs
        self.calls += to_gpu
        result = function(*args, **kwargs)
        return placed(result, inputs) if to_gpu else result

    def access(self, function, tensor, *value):
        """Read or set a property."""
        name = getattr(function.__self__, "__name__", None)
        if name == "grad" and any(on_gpu(one) != on_gpu(tensor) for one in tensors_in(value)):
            self.refuse("a gradient is on another device than its tensor")
        if value or not on_gpu(tensor):
            return function(tensor, *value)
        return PROPERTIES[name] if name in PROPERTIES else placed(function(tensor))

    def move(self, name, tensor, *args, **kwargs):
        """`to`, `cpu` and `cuda`. A move to the other device is a copy."""
        given = [*args, *kwargs.values()]
        devices = [torch.device(one).type for one in given if is_device(one)]
        devices += ["cuda" if on_gpu(one) else "cpu" for one in tensors_in(given)]
        if name != "to":
            devices, args, kwargs = [name], ["cpu"], {}
        to_gpu = devices == ["cuda"] if devices else on_gpu(tensor)
        if to_gpu:
            args = ["cpu" if is_device(one) else one for one in args]
            kwargs = {key: "cpu" if is_device(one) else one for key, one in kwargs.items()}
        result = tensor.to(*args, **kwargs)
        if result is tensor and to_gpu != on_gpu(tensor):
            result = tensor.clone()
        return placed(result) if to_gpu else result

    def index(self, function, tensor, index, *value):
        """A tensor on the GPU takes an index from either device, and a slice takes any values."""
        parts = index if isinstance(index, tuple) else (index,)
        if not on_gpu(tensor) and any(on_gpu(one) and one.dim() for one in tensors_in(parts)):
            self.refuse("an index on the GPU reads a tensor on the CPU")
        sliced = all(part is ... or isinstance(part, slice | int | None) for part in parts)
        strays = [one for one in tensors_in(value) if one.dim() and on_gpu(one) != on_gpu(tensor)]
        if strays and not sliced:
            self.refuse("an indexed assignment mixes devices")
        result = function(tensor, index, *value)
        return placed(result) if on_gpu(tensor) else result


def on_cpu_instead(function, device_type="cpu", *args, **kwargs):
    return function("cpu", *args, **kwargs)


class RealGpu(TorchFunctionMode):
    """`calls` counts the operations on it."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += any(tensor.is_cuda for tensor in tensors_in(args))
        return function(*args, **kwargs or {})


@pytest.fixture
def gpu(request):
    """The machine's own GPU if it has one, and otherwise the pretend one."""
    if torch.cuda.is_available():
        with RealGpu() as real:
            yield real
    else:
        yield request.getfixturevalue("pretend_gpu")


@pytest.fixture
def pretend_gpu(monkeypatch):
    """During the test there is one GPU, which has bfloat16."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):
        monkeypatch.setattr(torch, name, partial(on_cpu_instead, getattr(torch, name)))
    with PretendGpu() as pretend:
        yield pretend
    assert pretend.breaches == []
