"""The dense weights of a module, in their stored form.

They are taken in the order of `named_parameters`, so the file needs no names. Matrices are stored
at the chosen bits (int8 with one scale per row). Vectors and scales are float16 unless the matrices
are float32.
"""

import numpy as np
import torch
from torch import nn

from leanrec.storage.packed import Bits
from leanrec.storage.section import Tree, blank, expect

_SCALE_UNIT = 127  # a scale is stored as its row's largest weight, which float16 holds well


def _coded(parameter: torch.Tensor, bits: int) -> bool:
    return bits == 8 and parameter.dim() > 1


def weights_template(module: nn.Module, bits: Bits) -> Tree:
    """A state of the right size, for counting bytes. `module` may be on the meta device."""
    parameters = list(module.parameters())
    codes = sum(weight.numel() for weight in parameters if _coded(weight, bits))
    floats = sum(len(weight) if _coded(weight, bits) else weight.numel() for weight in parameters)
    return {
        "bits": bits,
        "codes": blank("i1", codes),
        "floats": blank("f4" if bits == 32 else "f2", floats),
    }


def pack_weights(module: nn.Module, bits: Bits) -> Tree:
    """The stored form of the module's parameters."""
    dtype = np.float32 if bits == 32 else np.float16
    codes = [np.empty(0, np.int8)]
    floats = [np.empty(0, dtype)]
    for parameter in module.parameters():
        values = parameter.detach().cpu().numpy().clip(np.finfo(dtype).min, np.finfo(dtype).max)
        if _coded(parameter, bits):
            rows = values.reshape(len(values), -1)
            largest = np.abs(rows).max(1, initial=1e-4).astype(dtype)
            scaled = np.rint(rows / largest[:, None] * _SCALE_UNIT).clip(-_SCALE_UNIT, _SCALE_UNIT)
            codes.append(scaled.astype(np.int8).ravel())
            floats.append(largest)
        else:
            floats.append(values.astype(dtype).ravel())
    return {"bits": bits, "codes": np.concatenate(codes), "floats": np.concatenate(floats)}


def load_weights(module: nn.Module, state: Tree) -> None:
    """Give `module`, which may be on the meta device, the float32 weights that `state` holds."""
    size_template = weights_template(module, state["bits"])
    codes, floats = (
        torch.from_numpy(
            expect(state[name], size_template[name].dtype, len(size_template[name]))
        ).float()
        for name in ("codes", "floats")
    )
    for name, parameter in list(module.named_parameters()):
        count = parameter.numel()
        if _coded(parameter, state["bits"]):
            scale = floats[: len(parameter)] / _SCALE_UNIT
            floats = floats[len(parameter) :]
            values = codes[:count].view(len(scale), -1) * scale[:, None]
            codes = codes[count:]
        else:
            values = floats[:count].clone()
            floats = floats[count:]
        parent, _, leaf = name.rpartition(".")
        weight = nn.Parameter(values.view(parameter.shape), requires_grad=False)
        setattr(module.get_submodule(parent), leaf, weight)
