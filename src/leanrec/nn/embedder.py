"""A layer together with the vocabulary that feeds it, and their stored form."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.errors import ModelFileError
from leanrec.host.torch_internals import hide_children
from leanrec.kernels.ids.find import describe
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.rows import Rows
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits, PackedRows, UniformRows
from leanrec.storage.section import Tree
from leanrec.storage.weights import load_weights, pack_weights, weights_template


def _tables(layer: Layer) -> dict[str, Rows | PackedRows]:
    children = layer.named_children()
    return {name: child for name, child in children if isinstance(child, Rows | PackedRows)}


def _without_tables(layer: Layer) -> Layer:
    """A view of the layer that has its dense weights only."""
    view = copy.copy(layer)
    hide_children(view, _tables(layer))
    return view


class Embedder(nn.Module):
    """Distinct IDs, vocabulary after vocabulary, to their vectors.

    Weights that the layer has not packed itself are saved at `bits`.
    """

    def __init__(self, index: KeyIndex, layer: Layer, bits: Bits) -> None:
        super().__init__()
        self.index = index
        self.layer = layer
        self.bits = bits
        self.tap: list[tuple[Ids, Tensor]] | None = None
        """If it is a list, each look-up adds its IDs and vectors, cut off from the weights."""

    @property
    def keyed(self) -> bool:
        """Whether it must be given keys, and not rows."""
        return self.layer.keyed

    @property
    def costly(self) -> bool:
        return self.layer.costly

    @property
    def shape(self) -> tuple[int, int]:
        """How many vocabularies it serves, and with how many floats."""
        return len(self.index.starts) - 1, self.layer.embedding_dim

    def has_row(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Which keys have a row of their own."""
        return self.index.find(keys, starts) != np.repeat(self.index.starts[:-1], np.diff(starts))

    def penalty(self) -> Tensor | None:
        return self.layer.penalty()

    def forward(
        self,
        ids: Tensor,
        starts: np.ndarray | None,
        counts: Tensor | None = None,
        side: Tensor | None = None,
        found: np.ndarray | None = None,
    ) -> Tensor:
        """Vectors for keys whose vocabularies begin at `starts` or, if that is None, for rows.

        A layer that takes no side features has them added to its vectors. `found` are the keys'
        rows if the caller has them, in which 0 may stand for any unseen row.
        """
        if starts is None:
            rows = ids
            known = None
        else:
            keys = ids.cpu().numpy()
            found = self.index.find(keys, starts) if found is None else found
            parts = describe(keys, found, starts, self.index.starts)
            ids, rows, known = (torch.from_numpy(part).to(ids.device) for part in parts)
        asked = Ids(rows, ids, counts, side, known)
        vectors = self.layer.lookup(asked).float()
        if self.tap is not None:
            self.tap.append((asked, vectors := vectors.detach().requires_grad_()))
        return vectors if side is None or self.layer.side_dim else vectors + side

    def _tree(self, tables: Tree, weights: Tree) -> Tree:
        dense = {"weights": weights} if weights["floats"].size else {}
        layer = [self.layer.stored_name, self.layer.settings]
        return {"layer": layer, "keys": self.index.state(), "tables": tables, **dense}

    def size_template(self, **packed: tuple[str, Tree]) -> Tree:
        """A state as large as this one can be. `packed` gives a table's kind and outline."""
        tables = {
            name: packed.get(name)
            or ("uniform", UniformRows.size_template(*table.shape, self.bits))
            if isinstance(table, Rows)
            else (table.kind, table.state())
            for name, table in _tables(self.layer).items()
        }
        return self._tree(tables, weights_template(_without_tables(self.layer), self.bits))

    def size(self, **packed: tuple[str, Tree]) -> int:
        """The most bytes that it will take in a file. The layer may be on the meta device."""
        return section.size(self.size_template(**packed))

    def state(self) -> Tree:
        """The stored form."""
        tables = {}
        for name, table in _tables(self.layer).items():
            packed = UniformRows.pack(table.weight, self.bits) if isinstance(table, Rows) else table
            tables[name] = packed.kind, packed.state()
        return self._tree(tables, pack_weights(_without_tables(self.layer), self.bits))

    @classmethod
    def from_state(cls, state: Tree) -> Self:
        """The read-only embedder that `state` describes."""
        kind, settings = state["layer"]
        if kind not in Layer.kinds:
            raise ModelFileError(
                f"The model uses the layer {kind!r}. Import the module that defines it first."
            )
        with torch.device("meta"):
            layer = Layer.kinds[kind](**settings)
        for name, table in _tables(layer).items():
            form, arguments = state["tables"][name]
            packed = PackedRows.kinds[form](**arguments)
            if packed.shape != table.shape:
                raise ValueError("a table of the wrong shape")
            setattr(layer, name, packed)
        if list(layer.parameters()):
            load_weights(layer, state["weights"])
        index = KeyIndex.from_state(state["keys"])
        if settings.get("num_embeddings", index.rows) != index.rows:
            raise ValueError("keys and rows that do not match")
        return cls(index, layer.eval(), state.get("weights", {}).get("bits", 32))
