"""The base of every embedding layer."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from leanrec.host.registry import is_ours, register
from leanrec.nn.basis import SharedVectors
from leanrec.nn.rows import Rows
from leanrec.ops.bags import take


class Ids(NamedTuple):
    """The `n` IDs of one look-up. In a model of your own, `rows` and `keys` are both the IDs."""

    rows: Tensor
    """int64 `[n]`: each ID's row in the vocabulary."""
    keys: Tensor
    """int64 `[n]`: each ID's key."""
    counts: Tensor | None = None
    """`[n]`: how often each occurs in the batch. Given to a `costly` layer; None means once."""
    side: Tensor | None = None
    """`[n, side_dim]`: each ID's side features, for a layer that takes them."""
    known: Tensor | None = None
    """`[n]`: whether the vocabulary has the ID. None if `rows` are the IDs themselves."""


class FusedLookup(NamedTuple):
    """A look-up that is `exp(log_gains[vocabulary]) * mask[rows] * table(rows)`.

    With `s`, of the table's shape, the last factor is `shrink(table(rows), s(rows), offset)`.
    `shared` turns that factor into the vectors that it is part of.
    """

    table: Rows
    log_gains: Tensor | None = None
    mask: Tensor | None = None
    s: Rows | None = None
    offset: Tensor | None = None
    shared: SharedVectors | None = None


class Layer(nn.Module):
    """An embedding: int64 IDs of any shape in, `[..., embedding_dim]` out.

    A subclass defines `lookup`. It keeps its tables in `Rows`, and passes the rest of its
    constructor's arguments up as `settings`, from which a model file rebuilds it.
    """

    kinds: ClassVar[dict[str, type["Layer"]]] = {}
    kind: ClassVar[str]
    """Its name in a model file. Unless the class sets one, that is the class's own name, after
    `own.` if one of leanrec's layers has it."""
    keyed: ClassVar[bool] = False
    """Whether it reads keys. If not, it reads row numbers, and a vocabulary supplies them."""
    costly: ClassVar[bool] = False
    """Whether `forward` should look up each distinct ID once."""
    side_dim = 0
    """How many side features it takes with each ID."""

    def __init_subclass__(cls) -> None:
        if "kind" not in cls.__dict__:
            holder = Layer.kinds.get(cls.__name__)
            namesake = holder is not None and is_ours(holder) and not is_ours(cls)
            cls.kind = f"own.{cls.__name__}" if namesake else cls.__name__
        register(Layer.kinds, cls.kind, cls, "layer")

    def __init__(self, embedding_dim: int, padding_idx: int | None, **settings: Any) -> None:
        super().__init__()
        if embedding_dim < 1:
            raise ValueError(f"embedding_dim must be at least 1, not {embedding_dim}")
        if padding_idx is not None and padding_idx < 0 and not self.keyed:
            padding_idx += settings["num_embeddings"]
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.settings = {"embedding_dim": embedding_dim, **settings}

    def lookup(self, ids: Ids) -> Tensor:
        """`[n, embedding_dim]`"""
        raise NotImplementedError

    def forward(self, ids: Tensor, side: Tensor | None = None) -> Tensor:
        if ids.is_floating_point():
            raise TypeError(f"IDs must be integers, not {ids.dtype}: a float loses digits")
        if (None if side is None else side.shape) != (
            (*ids.shape, self.side_dim) if self.side_dim else None
        ):
            raise ValueError(f"this layer takes {self.side_dim} side features with each ID")
        flat = ids.reshape(-1).long()
        padding = None if self.padding_idx is None else flat == self.padding_idx
        if self.costly and side is None and not torch.compiler.is_compiling():
            keys, inverse, counts = flat.unique(return_inverse=True, return_counts=True)
            counts = counts if padding is None else counts * (keys != self.padding_idx)
            vectors = take(self.lookup(Ids(keys, keys, counts)), inverse)
        else:
            side = None if side is None else side.reshape(len(flat), self.side_dim)
            vectors = self.lookup(Ids(flat, flat, None if padding is None else ~padding, side))
        if padding is not None:
            vectors = vectors.masked_fill(padding[:, None], 0)
        return vectors.reshape(*ids.shape, self.embedding_dim)

    def penalty(self) -> Tensor | None:
        """A term for the loss, about the last look-up."""
        return None

    def fused_lookup(self) -> FusedLookup | None:
        """The look-up in a form that trains faster, if it has one."""
        return None

    def keeps(self, base: type["Layer"]) -> bool:
        """Whether it looks up as `base` does, with no penalty, so that its fused form holds."""
        return type(self).lookup is base.lookup and type(self).penalty is Layer.penalty

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())
