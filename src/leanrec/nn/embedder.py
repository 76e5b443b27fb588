"""A layer together with the vocabulary that feeds it, and their stored form."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.distributed.group import ProcessGroup
from leanrec.distributed.sharding import ShardLookup, world_of
from leanrec.errors import ModelFileError
from leanrec.host.torch_internals import hide_children
from leanrec.kernels.ids.find import describe
from leanrec.modelfile.contents import StoredEmbedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.quantized import Quantized, as_array, load_weights, shapes_of
from leanrec.nn.rows import Rows
from leanrec.ops.sharded import returned
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits, UniformRows
from leanrec.storage.section import Tree
from leanrec.storage.weights import pack_weights, weights_template


def _tables(layer: Layer) -> dict[str, Rows | Quantized]:
    children = layer.named_children()
    return {name: child for name, child in children if isinstance(child, Rows | Quantized)}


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

    @property
    def world(self) -> ProcessGroup | None:
        """The ranks, if its layer is one of their shards. All must then look up IDs together."""
        return world_of(self.index)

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
        lookup = None
        if starts is None:
            if world := self.world:
                lookup = ShardLookup(world, ids.numpy())
                ids = torch.from_numpy(lookup.rows)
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
        vectors = returned(vectors, lookup) if lookup else vectors
        return vectors if side is None or self.layer.side_dim else vectors + side

    def _tree(self, tables: Tree, weights: Tree) -> Tree:
        dense = {"weights": weights} if weights["floats"].size else {}
        layer = [self.layer.kind, self.layer.settings]
        return {"layer": layer, "keys": self.index.state(), "tables": tables, **dense}

    def size_template(self, **packed: tuple[str, Tree]) -> Tree:
        """A state as large as this one can be. `packed` gives a table's kind and template."""
        tables = {}
        for name, table in _tables(self.layer).items():
            if isinstance(table, Quantized):
                tables[name] = table.packed.kind, table.packed.state()
            else:
                tables[name] = UniformRows.kind, UniformRows.size_template(*table.shape, self.bits)
        weights = weights_template(shapes_of(_without_tables(self.layer)), self.bits)
        return self._tree(tables | packed, weights)

    def size(self, **packed: tuple[str, Tree]) -> int:
        """The most bytes that it will take in a file. The layer may be on the meta device."""
        return section.size(self.size_template(**packed))

    def state(self) -> Tree:
        """The stored form."""
        tables = {}
        for name, table in _tables(self.layer).items():
            if isinstance(table, Quantized):
                packed = table.packed
            else:
                packed = UniformRows.pack(as_array(table.weight), self.bits)
            tables[name] = packed.kind, packed.state()
        weights = list(map(as_array, _without_tables(self.layer).parameters()))
        return self._tree(tables, pack_weights(weights, self.bits))

    @classmethod
    def of_stored(cls, stored: StoredEmbedder) -> Self:
        """The read-only embedder that a file describes."""
        if stored.kind not in Layer.kinds:
            raise ModelFileError(
                f"The model uses the layer {stored.kind!r}. Import its module first."
            )
        with torch.device("meta"):
            layer = Layer.kinds[stored.kind](**stored.settings)
        for name, table in _tables(layer).items():
            if stored.tables[name].shape != table.shape:
                raise ValueError("a table of the wrong shape")
            setattr(layer, name, Quantized(stored.tables[name]))
        if list(layer.parameters()):
            load_weights(layer, stored.weights)
        return cls(stored.index, layer.eval(), stored.weights.get("bits", 32))

    @classmethod
    def from_state(cls, state: Tree) -> Self:
        """The inverse of `state`."""
        return cls.of_stored(StoredEmbedder.from_state(state))
