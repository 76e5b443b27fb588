"""Where to train, and in what precision."""

import functools

import torch

from leanrec.errors import OptionError
from leanrec.host.torch_internals import onednn_has_bfloat16


def choose_device(name: str | None) -> torch.device:
    """The named device or, for None or `auto`, a GPU if there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise OptionError(f"There is no device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise OptionError(f"PyTorch finds no GPU {name!r} here. Use --device cpu.")
    return torch.device(str(name))


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the processor multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and onednn_has_bfloat16()
