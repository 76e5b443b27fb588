"""The values of a tiered table's codes, in operations that ONNX has too."""

import torch
from torch import Tensor

from leanrec.kernels.forward.tables.tiers import AXIS_SALT, BEND, MEMORY, MULTIPLIER, PHASES


def values_torch(windows: Tensor, levels: Tensor, trellis: bool) -> Tensor:
    """`[rows, axes]`, in steps. A window starts `MEMORY` bits before a code of so many `levels`."""
    codes = (windows >> MEMORY) & (levels - 1)
    if not trellis:
        return codes - (levels - 1).float() * 0.5
    salts = torch.arange(windows.shape[1], device=windows.device) * AXIS_SALT
    shifts = (((windows ^ salts) & (PHASES - 1)) * MULTIPLIER) >> MEMORY
    phases = (shifts + codes * (PHASES / levels.float()).long()) & (PHASES - 1)
    even = phases.float() * (2 / PHASES) - 1
    return even / (1 - BEND * even * even).sqrt()
