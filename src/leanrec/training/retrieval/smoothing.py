"""First vectors for a table, in which items that are taken together already lie together.

Random vectors are averaged over each group of items and back again, a few times. Whitening in
between keeps them from all becoming the same. It takes a fraction of an epoch and saves several.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.examples import Ragged
from leanrec.kernels.forward.bags import pool_grads
from leanrec.runtime.rows import list_means

_ROUNDS = 3


def _spread(vectors: Tensor, parts: Iterable[Ragged]) -> Tensor:
    """For each item, the sum of the means of its groups."""
    total = torch.zeros_like(vectors)
    own = torch.empty_like(vectors)
    for groups in parts:
        items = groups.items.astype(np.int32, copy=False)
        means = list_means(vectors.numpy(), groups)
        pool_grads(items, groups.offsets, np.ones(len(items), np.float32), means, own.numpy())
        total += own
    return total


def smoothed(groups: Callable[[], Iterable[Ragged]], counts: np.ndarray, dim: int) -> Tensor:
    """`[items, dim]`, at unit length but for the items whose `counts` in the groups are 0."""
    vectors = torch.randn(len(counts), dim)
    present = torch.from_numpy(counts > 0)[:, None]
    for _ in range(_ROUNDS):
        vectors = nn.functional.normalize(_spread(vectors, groups()))
        vectors = (vectors - vectors.sum(0) / present.sum()) * present
        strengths, axes = torch.linalg.eigh(vectors.T @ vectors)
        floor = 1e-3 * strengths.mean() + 1e-20
        vectors = nn.functional.normalize(vectors @ (axes * (strengths + floor).rsqrt()))
    return vectors
