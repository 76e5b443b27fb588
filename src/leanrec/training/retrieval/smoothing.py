"""First vectors for a table, in which items that are taken together already lie together.

Random vectors are averaged over each group of items and back again, a few times. Whitening in
between keeps them from all becoming the same. It takes a fraction of an epoch and saves several.
"""

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.examples import Ragged
from leanrec.kernels.forward.bags import pool_grads
from leanrec.runtime.rows import list_means

_ROUNDS = 3


def smoothed(groups: Ragged, count: int, dim: int) -> Tensor:
    """`[count, dim]`, at unit length but for the items that are in no group."""
    vectors = torch.randn(count, dim)
    items = groups.items.astype(np.int32, copy=False)
    ones = np.ones(len(items), np.float32)
    present = torch.from_numpy(np.bincount(items, minlength=count) > 0)[:, None]
    for _ in range(_ROUNDS):
        means = list_means(vectors.numpy(), groups)
        pool_grads(items, groups.offsets, ones, means, vectors.numpy())
        vectors = nn.functional.normalize(vectors)
        vectors = (vectors - vectors.sum(0) / present.sum()) * present
        strengths, axes = torch.linalg.eigh(vectors.T @ vectors)
        floor = 1e-3 * strengths.mean() + 1e-20
        vectors = nn.functional.normalize(vectors @ (axes * (strengths + floor).rsqrt()))
    return vectors
