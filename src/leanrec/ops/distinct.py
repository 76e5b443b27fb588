"""A batch's distinct IDs, as tensors."""

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.ops.tensors import array, use_kernels

_HALF_RANGE = 2**31


def distinct_torch(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """`distinct` in PyTorch alone. All the segments go through one sort, as a GPU prefers."""
    ranked = None
    if ids.dtype == torch.int64:  # too wide to share a number with its segment
        ranked, ids = ids.unique(return_inverse=True)
    lengths = torch.from_numpy(np.diff(bounds)).to(ids.device)
    firsts = torch.arange(len(bounds), device=ids.device) << 32
    tags = firsts[:-1].repeat_interleave(lengths, output_size=len(ids))
    pairs, inverse = (tags + _HALF_RANGE + ids).unique(return_inverse=True)
    values = (pairs & (2**32 - 1)) - _HALF_RANGE
    starts = torch.searchsorted(pairs, firsts).cpu().numpy()
    return values if ranked is None else ranked[values], starts, inverse.int()


def distinct(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """The distinct values within each segment `ids[bounds[s]:bounds[s + 1]]`.

    Returns the int64 values, segment after segment; where each segment's values start; and the
    int32 `inverse` for which `values[inverse] == ids`. No ID may be its type's least value.
    """
    if not use_kernels(ids):
        return distinct_torch(ids, bounds)
    values, starts, inverse = distinct_arrays(array(ids), bounds, Workspace())
    return torch.from_numpy(values), starts, torch.from_numpy(inverse)
