"""Universal hashes of keys: `(a * mix(key) + b) mod 2^64`, of which the top bits are used.

The multipliers follow from a seed, so nothing is stored. int64 arithmetic wraps, as it must.
"""

import numpy as np
import torch
from numba import float32, int32, uint64
from torch import Tensor

from leanrec.kernels.hashing import PRIMES, mix, mixed
from leanrec.kernels.jit import share, threaded
from leanrec.kernels.simd import LANES, load, store
from leanrec.kernels.tensors import array, empty, use_kernels

_P2, _P3 = (int(prime.view(np.int64)) for prime in PRIMES[1:3])
_CODE_BITS = 20
_CODE_STEP = 2.0 ** (1 - _CODE_BITS)


def family(count: int, seed: int) -> Tensor:
    """int64 `[2, count]`: the odd multiplier and the addend of each of `count` hashes."""
    start = mixed(np.array([seed + 1], np.int64)).view(np.int64)
    numbers = mixed(start + np.arange(2 * count)).view(np.int64)
    return torch.from_numpy(np.array([numbers[::2] | 1, numbers[1::2]]))


def top(values: Tensor, bits: int) -> Tensor:
    """The highest `bits` of each int64, as a number of 0 or more."""
    return (values >> (64 - bits)) & (2**bits - 1)


def mix_plain(keys: Tensor) -> Tensor:
    """`hashing.mix` in PyTorch alone."""
    keys = (keys ^ top(keys, 31)) * _P2
    keys = (keys ^ top(keys, 35)) * _P3
    return keys ^ top(keys, 32)


def _hashes_plain(keys: Tensor, hashes: Tensor) -> Tensor:
    return mix_plain(keys)[:, None] * hashes[0] + hashes[1]


@threaded
def _buckets(
    task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, size: int, out: np.ndarray
) -> None:
    first, last = share(task, tasks, len(keys))
    for at in range(first, last):
        key = mix(uint64(keys[at]))
        for one in range(hashes.shape[1]):
            top = (key * uint64(hashes[0, one]) + uint64(hashes[1, one])) >> uint64(32)
            out[at, one] = (top * uint64(size)) >> uint64(32)


def buckets_plain(keys: Tensor, hashes: Tensor, size: int) -> Tensor:
    """`buckets` in PyTorch alone."""
    return (top(_hashes_plain(keys, hashes), 32) * size) >> 32


def buckets(keys: Tensor, hashes: Tensor, size: int) -> Tensor:
    """int64 `[keys, hashes]`, each below `size`, which is below 2^31."""
    if not use_kernels(keys):
        return buckets_plain(keys, hashes, size)
    out = empty(len(keys), hashes.shape[1], dtype=torch.int64)
    _buckets(array(keys), array(hashes), size, out.numpy())
    return out


@threaded
def _uniform(task: int, tasks: int, keys: np.ndarray, hashes: np.ndarray, out: np.ndarray) -> None:
    multipliers, addends = hashes[0], hashes[1]
    first, last = share(task, tasks, len(keys))
    width, line = out.shape[1], np.empty(out.shape[1], np.float32)
    for at in range(first, last):
        key = mix(uint64(keys[at]))
        for one in range(width):
            hashed = key * uint64(multipliers[one]) + uint64(addends[one])
            level = float32(int32(hashed >> uint64(64 - _CODE_BITS)))
            line[one] = (level + float32(0.5)) * float32(_CODE_STEP) - float32(1)
        for one in range(0, width, LANES):
            store(out, at * width + one, width - one, load(line, one, width - one))


def uniform_plain(keys: Tensor, hashes: Tensor) -> Tensor:
    """`uniform` in PyTorch alone."""
    return (top(_hashes_plain(keys, hashes), _CODE_BITS).float() + 0.5) * _CODE_STEP - 1


def uniform(keys: Tensor, hashes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[keys, hashes]`: about a million evenly spaced levels, strictly inside (-1, 1)."""
    if not use_kernels(keys):
        return uniform_plain(keys, hashes).to(dtype)
    out = empty(len(keys), hashes.shape[1], dtype=dtype)
    _uniform(array(keys), array(hashes), array(out))
    return out
