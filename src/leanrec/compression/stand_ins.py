"""Drop-in stand-ins for `nn.Embedding` and `nn.EmbeddingBag`, as `leanrec.compress` makes them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.errors import ModelFileError, OptionError
from leanrec.host.torch_defaults import usual_defaults
from leanrec.host.torch_internals import CustomState, share_forward_hooks, tree_leaves
from leanrec.nn.embedder import Embedder
from leanrec.ops.bags import take
from leanrec.storage import container, section

Table = nn.Embedding | nn.EmbeddingBag


class _Weight:
    """Has a table's `dtype`, `device` and `shape`, and refuses any use of its values."""

    def __init__(self, name: str, like: Tensor, shape: tuple[int, int]) -> None:
        self._name = name
        self.dtype = like.dtype
        self.device = like.device
        self.shape = torch.Size(shape)
        self.requires_grad = False

    def _refuse(self, *_: Any) -> NoReturn:
        raise OptionError(
            f"The model reads {self._name}.weight directly, and a packed table has none. Look its "
            f"rows up by calling it, or leave it as it is with exclude=[{self._name!r}]."
        )

    __getattr__ = __getitem__ = __len__ = __neg__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = tree_leaves([args, kwargs])
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()


class StandIn(nn.Module):
    """Is called as `table` was. `source` gives the float32 vectors of distinct row numbers."""

    like: Tensor

    def __init__(self, name: str, table: Table, source: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.name = name
        self.source = source
        self.training = table.training
        self.num_embeddings = table.num_embeddings
        self.embedding_dim = table.embedding_dim
        self.padding_idx = table.padding_idx
        self.mode: str | None = getattr(table, "mode", None)
        self.include_last_offset: bool = getattr(table, "include_last_offset", False)
        device = "cpu" if table.weight.is_meta else table.weight.device
        self.register_buffer("like", torch.empty(0, dtype=table.weight.dtype, device=device), False)
        share_forward_hooks(table, self)

    @property
    def weight(self) -> _Weight:
        return _Weight(self.name, self.like, (self.num_embeddings, self.embedding_dim))

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, places = input.long().unique(return_inverse=True)
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self.num_embeddings:
            raise IndexError(f"{self.name} has no row {rows[0] if rows[0] < 0 else rows[-1]}")
        vectors = self.source(rows)
        if self.mode is None:
            found = take(vectors, places.flatten()).view(*input.shape, self.embedding_dim)
            return found.to(self.like.dtype)
        padding = None if self.padding_idx is None else input == self.padding_idx
        return nn.functional.embedding_bag(
            places + 1 if padding is None else (places + 1).masked_fill(padding, 0),
            nn.functional.pad(vectors, (0, 0, 1, 0)).to(self.like.dtype),
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if padding is None else 0,
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode}"


class PackedTable(CustomState):
    """Row numbers to vectors. Its whole state is one uint8 tensor, `packed`, with a checksum.

    Rows for padding are kept exactly.
    """

    state_name = "packed"

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._read(data)

    @staticmethod
    def encode(state: section.Tree, exact: dict[int, np.ndarray]) -> bytes:
        """The stored form of an embedder's `state`, with the `exact` vectors of some rows."""
        tree = {"table": state, "rows": list(exact), "vectors": list(exact.values())}
        return container.seal(section.encode(tree))

    @staticmethod
    def size(size_template: section.Tree, exact: dict[int, np.ndarray]) -> int:
        """The most bytes that `encode` gives for a state of this size template."""
        tree = {"table": size_template, "rows": list(exact), "vectors": list(exact.values())}
        return section.size(tree) + len(container.seal(b""))

    def _read(self, data: bytes) -> None:
        with usual_defaults(), container.checked("A packed table"):
            tree = section.decode(container.unseal(data, "A packed table"))
            embedder = Embedder.from_state(tree["table"])
            if embedder.shape[0] != 1:
                raise ModelFileError("A packed table is damaged.")
            self.embedder = embedder
            self._exact = dict(zip(tree["rows"], tree["vectors"], strict=True))

    def forward(self, rows: Tensor) -> Tensor:
        vectors = self.embedder(rows, np.array([0, len(rows)]))
        for row, vector in self._exact.items():
            vectors[rows == row] = torch.from_numpy(vector).to(vectors.device)
        return vectors

    def state_tensor(self) -> Tensor:
        data = bytearray(self.encode(self.embedder.state(), self._exact))
        return torch.from_numpy(np.frombuffer(data, np.uint8))

    def load_state_tensor(self, tensor: Tensor) -> None:
        device = next(self.buffers()).device
        self._read(tensor.cpu().numpy().tobytes())
        self.to(device)
