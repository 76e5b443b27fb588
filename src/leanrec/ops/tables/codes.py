"""Hashes of keys as tensors: buckets of a table, and the codes that DHE decodes."""

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.forward.tables.codes import (
    CODE_BITS,
    CODE_STEP,
    hash_buckets,
    hash_family,
    hash_levels,
)
from leanrec.kernels.ids.hashing import PRIMES
from leanrec.ops.tensors import array, empty, use_kernels

_P2, _P3 = (int(prime.view(np.int64)) for prime in PRIMES[1:3])  # int64 products wrap, as they must


def family(count: int, seed: int) -> Tensor:
    """int64 `[2, count]`: the odd multiplier and the addend of each of `count` hashes."""
    return torch.from_numpy(hash_family(count, seed))


def _top(values: Tensor, bits: int) -> Tensor:
    """The highest `bits` of each int64, as a number of 0 or more."""
    return (values >> (64 - bits)) & (2**bits - 1)


def mix_torch(keys: Tensor) -> Tensor:
    """`hashing.mix` in PyTorch alone."""
    keys = (keys ^ _top(keys, 31)) * _P2
    keys = (keys ^ _top(keys, 35)) * _P3
    return keys ^ _top(keys, 32)


def _hashes_torch(keys: Tensor, hashes: Tensor) -> Tensor:
    return mix_torch(keys)[:, None] * hashes[0] + hashes[1]


def buckets_torch(keys: Tensor, hashes: Tensor, size: int) -> Tensor:
    """`buckets` in PyTorch alone."""
    return (_top(_hashes_torch(keys, hashes), 32) * size) >> 32


def buckets(keys: Tensor, hashes: Tensor, size: int) -> Tensor:
    """int64 `[keys, hashes]`, each below `size`, which is below 2^31."""
    if not use_kernels(keys):
        return buckets_torch(keys, hashes, size)
    out = empty(len(keys), hashes.shape[1], dtype=torch.int64)
    hash_buckets(array(keys), array(hashes), size, out.numpy())
    return out


def uniform_torch(keys: Tensor, hashes: Tensor) -> Tensor:
    """`uniform` in PyTorch alone."""
    return (_top(_hashes_torch(keys, hashes), CODE_BITS).float() + 0.5) * CODE_STEP - 1


def uniform(keys: Tensor, hashes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[keys, hashes]`: about a million evenly spaced levels, strictly inside (-1, 1)."""
    if not use_kernels(keys):
        return uniform_torch(keys, hashes).to(dtype)
    out = empty(len(keys), hashes.shape[1], dtype=dtype)
    hash_levels(array(keys), array(hashes), array(out))
    return out
