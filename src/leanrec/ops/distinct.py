"""A batch's distinct IDs, as tensors."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.data.batches import translate
from leanrec.kernels.ids.distinct import distinct_arrays
from leanrec.ops.tensors import array, use_kernels


def distinct_torch(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """`distinct` in PyTorch alone."""
    parts = [ids[start:stop].unique(return_inverse=True) for start, stop in pairwise(bounds)]
    starts = np.cumsum([0, *(len(values) for values, _ in parts)])
    inverse = torch.cat([own + start for (_, own), start in zip(parts, starts, strict=False)])
    return torch.cat([values for values, _ in parts]).long(), starts, inverse.int()


def distinct(ids: Tensor, bounds: np.ndarray) -> tuple[Tensor, np.ndarray, Tensor]:
    """The distinct values within each segment `ids[bounds[s]:bounds[s + 1]]`.

    Returns the int64 values, segment after segment; where each segment's values start; and the
    int32 `inverse` for which `values[inverse] == ids`. No ID may be its type's least value.
    """
    if not use_kernels(ids):
        return distinct_torch(ids, bounds)
    values, starts, inverse = distinct_arrays(array(ids), bounds, Workspace())
    return torch.from_numpy(values), starts, torch.from_numpy(inverse)


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """`outer[inner]`, for two of `distinct`'s inverses."""
    if not use_kernels(inner):
        return outer[inner]
    return torch.from_numpy(translate(array(outer), array(inner)))
