"""A retriever as a graph: the score of a user or a history with an item, and the best items."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from leanrec.backbones.retriever import ViewEncoder
from leanrec.export.onnx.graph import graph_layer, repack
from leanrec.export.onnx.lookups import Constants, Finder, Numbers, SideFeatures, pick
from leanrec.kernels.forward.items import ITEM_UNIT, QUERY_UNIT
from leanrec.kernels.ids.hashing import MISSING, PADDING
from leanrec.modelfile.contents import ModelFile
from leanrec.nn import Embedder, Ids
from leanrec.nn.quantized import Quantized, load_weights
from leanrec.objectives import objective_of
from leanrec.ops.softmax import unit_torch
from leanrec.runtime.recommending.retriever import unlisted_score
from leanrec.storage.keyindex import KeyIndex

RANKING_OUTPUTS = ("best_items", "best_scores")


def _rounded(vectors: Tensor, unit: int) -> Tensor:
    """As `ItemTable` rounds them."""
    scales = vectors.abs().amax(1, keepdim=True).clamp(min=1e-20) / unit
    return (vectors / scales).round() * scales


class _Stored(nn.Module):
    """An embedder of one vocabulary."""

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.finder = Finder(embedder.index)
        self.layer: Any = graph_layer(embedder)

    def forward(self, keys: Tensor, side: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows, known = self.finder(keys, torch.zeros_like(keys))
        vectors = self.layer.lookup(Ids(rows, keys, None, side, known))
        return vectors if side is None or self.layer.side_dim else vectors + side, known


class RetrieverGraph(nn.Module):
    """Beside the score, it gives what `add_ranking` needs. Item 0 stands for any unlisted one.

    The items' vectors follow from constants alone, so a runtime works them out when it loads.
    """

    def __init__(self, model: ModelFile) -> None:
        super().__init__()
        assert model.catalogue and model.encoder
        self._model = model
        self._catalogue = catalogue = model.catalogue
        self._encoder = encoder = model.encoder
        self.items = _Stored(Embedder.of_stored(model.embedders[0]))
        self.users = model.users and _Stored(Embedder.of_stored(model.users))
        self.head = ViewEncoder(len(encoder.decays), encoder.dim, model.recipe.hidden)
        load_weights(self.head, model.dense)
        repack(self.head, model.dense["bits"])
        index = KeyIndex.build([catalogue.keys], [False])
        by_row = np.argsort(index.find_in(0, catalogue.keys))
        self.finder = Finder(index)
        in_order = np.array_equal(by_row, np.arange(len(by_row)))
        self.numbers = None if in_order else Numbers(np.r_[0, by_row + 1])
        popular, levels = np.unique(catalogue.popular_scores, return_inverse=True)
        self.levels = Numbers(levels)
        self.constants = Constants(popular=popular, decays=encoder.decays)
        self.side = None
        if model.side and catalogue.features:
            numbers = np.arange(len(by_row))
            self.side = SideFeatures(numbers, catalogue.features, Quantized(model.side))

    def _item_vectors(self) -> Tensor:
        numbers = torch.arange(len(self._catalogue.ids))
        rows = self.items(numbers, self.side(numbers) if self.side else None)[0]
        popular = pick(self.constants.popular, self.levels())[:, None]
        biases = rows[:, -1:] + self._encoder.popularity_weight * popular
        vectors = torch.cat([_rounded(unit_torch(rows[:, :-1]), ITEM_UNIT), biases, popular], 1)
        unlisted = torch.zeros(1, self._encoder.dim + 2)
        unlisted[:, -2:] = unlisted_score(self._model)
        return torch.cat([unlisted, vectors])

    def _numbers(self, keys: Tensor) -> Tensor:
        rows = self.finder(keys, torch.zeros_like(keys))[0]
        return pick(self.numbers(), rows) if self.numbers else rows

    def _views(self, past: Tensor, vectors: Tensor) -> Tensor:
        if not self._encoder.ordered and not self._catalogue.repeats:
            past = past.sort(1).values
            past = past * (past != nn.functional.pad(past, (1, 0))[:, :-1])
        listed = (past > 0).float()
        ages = listed.sum(1, keepdim=True) - listed.cumsum(1)
        if self._encoder.ordered:
            listed = listed * (ages < self._catalogue.history_length)
        weights = self.constants.decays[:, None] ** ages[:, None] * listed[:, None]
        return unit_torch(weights @ pick(vectors[:, :-2], past)).flatten(1)

    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        user, item, history = columns
        vectors = self._item_vectors()
        past = self._numbers(history)
        known = (past > 0).any(1, keepdim=True)
        queries = self._encoder.scale * unit_torch(self.head(self._views(past, vectors))) * known
        if self.users:
            stored, has_row = self.users(user)
            queries = queries + stored * (has_row[:, None] & ~known)
            known = known | has_row[:, None]
        queries = torch.cat([_rounded(queries, QUERY_UNIT), known.float(), (~known).float()], 1)
        raw = (queries * pick(vectors, self._numbers(item))).sum(1)
        left_out = past * 0 if self._catalogue.repeats else past
        return objective_of(self._model.schema).predict_torch(raw), queries, vectors.T, left_out


def add_ranking(graph: onnx.GraphProto, user: str, item: str, history: str) -> None:
    """Replace the graph's further outputs by the best `k` items, and give each input a default.

    With the default `k` of 0, no query is ranked.
    """
    mark = graph.output[1].name  # no other name starts with this and a dot
    queries, vectors, left_out = (output.name for output in graph.output[1:])
    del graph.output[1:]

    def constant(name: str, values: Any, dtype: type = np.int64) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{mark}.{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    k = "k" + "_" * sum(name.rstrip("_") == "k" for name in (user, item))
    graph.input.append(helper.make_tensor_value_info(k, onnx.TensorProto.INT64, [1]))
    for name, default in ((user, [MISSING]), (item, [MISSING]), (history, [[PADDING]]), (k, [0])):
        constant(name, default)
    zero, one, end = (constant(f"{mark}.at{n}", [n]) for n in (0, 1, 2**62))
    ranked = node("Mul", node("Min", k, one), end)
    queries = node("Slice", queries, zero, ranked)
    rows = node("Concat", node("Shape", queries, end=1), one, axis=0)
    left_out = node("Expand", node("Slice", left_out, zero, ranked), rows)
    lowest = node("Expand", constant(f"{mark}.low", -np.inf, np.float32), node("Shape", left_out))
    scores = node("ScatterElements", node("MatMul", queries, vectors), left_out, lowest, axis=1)
    scores = node("Slice", scores, one, end, one)
    most = node("Min", k, node("Shape", scores, start=1))
    graph.node.append(helper.make_node("TopK", [scores, most], RANKING_OUTPUTS[::-1], axis=1))
    kinds = onnx.TensorProto.INT64, onnx.TensorProto.FLOAT
    for name, kind in zip(RANKING_OUTPUTS, kinds, strict=True):
        graph.output.append(helper.make_tensor_value_info(name, kind, ["ranked", "k"]))
    for value in graph.input[:3]:  # each may be left at its default, which serves every row
        value.type.tensor_type.shape.dim[0].dim_param = f"{value.name}_batch"
