"""The base of every embedding layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from leanrec.kernels.stack import take


class Layer(nn.Module):
    """An embedding: int64 IDs of any shape in, `[..., embedding_dim]` out.

    A subclass defines `lookup`. It keeps its tables in `Rows`, and passes the rest of its
    constructor's arguments up as `settings`, from which a model file rebuilds it.
    """

    kinds: ClassVar[dict[str, type["Layer"]]] = {}
    keyed: ClassVar[bool] = False
    """Whether it reads keys. If not, it reads row numbers, and a vocabulary supplies them."""
    costly: ClassVar[bool] = False
    """Whether `forward` should look up each distinct ID once."""

    def __init_subclass__(cls) -> None:
        Layer.kinds[cls.__name__] = cls

    def __init__(self, embedding_dim: int, padding_idx: int | None, **settings: Any) -> None:
        super().__init__()
        if embedding_dim < 1:
            raise ValueError(f"embedding_dim must be at least 1, not {embedding_dim}")
        if padding_idx is not None and padding_idx < 0 and not self.keyed:
            padding_idx += settings["num_embeddings"]
        self.embedding_dim, self.padding_idx = embedding_dim, padding_idx
        self.settings = {"embedding_dim": embedding_dim, **settings}

    def lookup(self, rows: Tensor, keys: Tensor) -> Tensor:
        """`[n, embedding_dim]` for `n` IDs, each given as its vocabulary row and as its key."""
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise TypeError(f"IDs must be integers, not {ids.dtype}: a float loses digits")
        flat = ids.reshape(-1).long()
        if self.costly and not torch.compiler.is_compiling():
            distinct, inverse = flat.unique(return_inverse=True)
            vectors = take(self.lookup(distinct, distinct), inverse)
        else:
            vectors = self.lookup(flat, flat)
        if self.padding_idx is not None:
            vectors = vectors.masked_fill((flat == self.padding_idx)[:, None], 0)
        return vectors.reshape(*ids.shape, self.embedding_dim)

    def penalty(self) -> Tensor | None:
        """A term for the loss, about the last look-up."""
        return None

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())
