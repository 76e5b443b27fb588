"""Scratch arrays for kernels.

Every training step needs arrays of about the same sizes. New ones would start outside the cache,
so a workspace hands out the same memory again by name, and grows it when a batch needs more.
"""

import math

import numpy as np


class Workspace:
    """Arrays that keep their place from step to step."""

    def __init__(self) -> None:
        self._held: dict[str, np.ndarray] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        """An empty array that starts a cache line. It is valid until `name` is next asked for."""
        size = math.prod(shape)
        if (held := self._held.get(name)) is None or len(held) < size:
            spare: np.ndarray = np.empty(size + size // 8 + 64, dtype)
            held = self._held[name] = spare[-spare.ctypes.data % 64 // spare.itemsize :]
        return held[:size].reshape(shape)
