"""A loaded model as a module of fixed shapes: one input per column, and lists padded.

Layers and the backbone are the model's own. What is here is what a graph must do differently: it
cannot call the kernels, or shrink a batch to its distinct IDs.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from leanrec.backbones.engine import load_network
from leanrec.backbones.fields import pair_products, read_out_torch
from leanrec.export.onnx.joins import Join
from leanrec.export.onnx.lookups import Constants, Finder, Numbers, SideFeatures, lowered, pick
from leanrec.features.catalogue import ITEM
from leanrec.features.schema import Column
from leanrec.kernels.ids.find import SALT
from leanrec.kernels.ids.hashing import MISSING, PADDING, PRIMES
from leanrec.modelfile.contents import ModelFile
from leanrec.nn import Embedder, Ids, Layer
from leanrec.nn.mixed import parts
from leanrec.nn.quantized import Quantized
from leanrec.objectives import objective_of
from leanrec.ops.tables.codes import mix_torch
from leanrec.storage.weights import SCALE_UNIT, is_coded, quantize

_P1 = int(PRIMES[0].view(np.int64))


class _Stored(Constants):
    """A matrix as the int8 codes and row scales that it was read from."""

    def forward(self, codes: Tensor) -> Tensor:
        return codes.float() * self.scale


class _Widened(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.float()


def repack(module: nn.Module, bits: int) -> None:
    """Hold the module's dense weights as the file does, and widen them in the graph."""
    for name, weight in list(module.named_parameters()) if bits < 32 else ():
        path, _, leaf = name.rpartition(".")
        form: nn.Module = _Widened()
        stored = weight.half()
        if is_coded(weight.shape, bits):
            codes, largest = quantize(weight.numpy())
            stored = torch.from_numpy(codes).view(weight.shape)
            scale = largest.astype(np.float32) / SCALE_UNIT
            form = _Stored(scale=scale.reshape(-1, *[1] * (weight.dim() - 1)))
        setattr(parent := module.get_submodule(path), leaf, nn.Parameter(stored, False))
        parametrize.register_parametrization(parent, leaf, form, unsafe=True)


def graph_layer(embedder: Embedder) -> Layer:
    """The embedder's layer, changed to hold its tables and weights as the file does."""
    layer = embedder.layer
    repack(layer, embedder.bits)
    for name, table in list(layer.named_children()):
        if isinstance(table, Quantized):
            setattr(layer, name, lowered(table))
    return layer


@dataclass
class _Items:
    """`fields.Items`, with `vectors` as `[batch, length, dim]` and zeros for padding."""

    vectors: Tensor
    lengths: Tensor

    def spread(self, values: Tensor) -> Tensor:
        return values[:, None]

    def sum(self, weights: Tensor) -> Tensor:
        return (self.vectors * weights).sum(1)


@dataclass
class _Fields:
    """`Fields`, from `rows` of `[batch, fields, width]`."""

    rows: Tensor
    dim: int
    lists: dict[int, _Items]
    numbers: Tensor | None

    def linear(self) -> Tensor:
        return self.rows[..., self.dim].sum(1)

    def pairwise(self) -> Tensor:
        vectors = self.stacked()
        return 0.5 * ((summed := vectors.sum(1)) * summed - (vectors * vectors).sum(1)).sum(1)

    def read_out(self, weights: Tensor) -> Tensor:
        return read_out_torch(self.rows, weights)

    def stacked(self) -> Tensor:
        return self.rows[..., : self.dim]

    def products(self) -> Tensor:
        return pair_products(self.stacked())

    def flat(self) -> Tensor:
        return self.stacked().flatten(1)

    def vector(self, field: int) -> Tensor:
        return self.rows[:, field, : self.dim]

    def items(self, field: int) -> _Items:
        return self.lists[field]

    def through(self, layer: nn.Linear) -> Tensor:
        return layer(self.flat())


class _Buckets(Constants):
    """`Column.buckets` and `Column.continuous`, for several columns side by side."""

    def __init__(self, columns: list[Column]) -> None:
        counts = np.array([len(column.edges) for column in columns])
        edges = np.full((len(columns), counts.max() + 1), np.nan)
        for line, column in zip(edges, columns, strict=True):
            line[: len(column.edges)] = column.edges
        super().__init__(
            edges=edges, counts=counts, firsts=np.arange(len(columns)) * edges.shape[1]
        )

    def forward(self, values: Tensor) -> Tensor:
        return torch.where(values.isnan(), MISSING, (values[..., None] >= self.edges).sum(2))

    def continuous(self, values: Tensor, keys: Tensor) -> Tensor:
        below = (keys.double() - 1).clamp(min=0).minimum((self.counts - 2).double().clamp(min=0))
        low, high = (pick(self.edges.flatten(), below.long() + self.firsts + at) for at in (0, 1))
        places = (below + ((values - low) / (high - low)).clamp(0, 1)) / (self.counts - 1).double()
        return torch.where(values.isnan(), 0, 2 * places - 1).float()


def _cross(left: Tensor, right: Tensor) -> Tensor:
    keys = mix_torch(mix_torch(left + _P1) + right)
    return torch.where(keys <= MISSING, keys + 2, keys)


class Graph(nn.Module):
    """The network of a model file, with its tables and weights in the form that they are stored."""

    def __init__(self, model: ModelFile) -> None:
        super().__init__()
        network = load_network(model)
        schema = model.schema
        self._schema = schema
        self._dim = network.dim
        self.head = network.head
        self._choices = model.choices
        embedders = parts(network.embedder)
        repack(self.head, model.dense["bits"])
        self.layers = nn.ModuleList(map(graph_layer, embedders))
        self.finders = nn.ModuleList(Finder(embedder.index) for embedder in embedders)
        self._numeric = [c for c in schema.columns if c.role in ("numeric", "time")]
        self.buckets = _Buckets(self._numeric) if self._numeric else None
        if model.counters:
            self.counted = Finder(model.counters.index)
            self.levels = Numbers(model.counters.levels)
        times = [column.name for column in schema.columns if column.role == "time"]
        self.joins = nn.ModuleList(Join(table, times) for table in model.side_tables)
        self.side = None
        if network.side and (catalogue := model.catalogue) and catalogue.features:
            self.side = SideFeatures(catalogue.keys, catalogue.features, network.side.table)

    def _keys(self, inputs: dict[str, Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Each field's keys as `[batch, length]`, and the continuous features."""
        schema = self._schema
        numbers = None
        parts = {
            name: [keys if keys.dim() == 2 else keys[:, None]] for name, keys in inputs.items()
        }
        if self.buckets:
            values = [parts[column.name][0] for column in self._numeric]
            floats = [
                v if v.is_floating_point() else torch.where(v <= MISSING, np.nan, v.double())
                for v in values
            ]
            found = self.buckets(both := torch.cat(floats, 1))
            for column, own, keys in zip(self._numeric, values, found.split(1, 1), strict=True):
                parts[column.name] = [keys]
                if column.role == "time":
                    hours = (own - own % 3600).div(3600, rounding_mode="trunc")
                    days = (hours - hours % 24).div(24, rounding_mode="trunc")
                    clock = hours % 24, (days + 3) % 7
                    parts[column.name] += [
                        torch.where(own <= MISSING, MISSING, part) for part in clock
                    ]
            if wanted := [self._numeric.index(column) for column in schema.continuous_columns]:
                numbers = self.buckets.continuous(both, found)[:, wanted]
        fields = [
            functools.reduce(_cross, (parts[n][f.part] for n in f.columns)) for f in schema.fields
        ]
        if count := len(schema.counters):
            rows = self.counted(torch.cat(fields[-count:], 1), torch.arange(count))[0]
            fields[-count:] = pick(self.levels(), rows).split(1, 1)
        return fields, numbers

    def _embed(self, part: int, fields: list[int], keys: list[Tensor]) -> Tensor:
        """`[batch, all the fields' lengths, width]`, from the embedder that serves them."""
        layout = self._schema.layout
        layer = self.layers[part]
        served = [vocab for vocab, choice in enumerate(self._choices) if choice == part]
        singles = [served.index(layout.vocabs[f]) for f in fields if not layout.is_list[f]]
        lists = [(served.index(layout.vocabs[f]), f) for f in fields if layout.is_list[f]]
        runs = [torch.full((keys[field].shape[1],), vocab) for vocab, field in lists]
        vocabs = torch.cat([torch.tensor(singles, dtype=torch.int64), *runs])
        both = torch.cat([keys[field] for field in fields], 1)
        rows, known = self.finders[part](both, vocabs)
        side = None
        if self.side and ITEM in served:
            side = self.side(torch.where(vocabs == served.index(ITEM), both, PADDING).flatten())
        elif layer.side_dim:
            side = torch.zeros(both.numel(), int(layer.side_dim))  # type: ignore[arg-type]
        ids = Ids(rows.flatten(), (both + vocabs * SALT).flatten(), None, side, known.flatten())
        vectors = layer.lookup(ids)  # type: ignore[operator]
        vectors = vectors if side is None or layer.side_dim else vectors + side
        return vectors.unflatten(0, both.shape)

    def forward(self, *columns: Tensor) -> Tensor:
        layout = self._schema.layout
        inputs = dict(zip(self._schema.names, columns, strict=True))
        for join in self.joins:
            inputs = join(inputs)
        keys, numbers = self._keys(inputs)
        blocks = []
        order = []
        lists = {}
        for part in range(len(self.layers)):
            fields = [f for f, vocab in enumerate(layout.vocabs) if self._choices[vocab] == part]
            singles, many = (
                [f for f in fields if layout.is_list[f] == kind] for kind in (False, True)
            )
            vectors = self._embed(part, singles + many, keys)
            first, *rest = vectors.split([len(singles), *(keys[f].shape[1] for f in many)], 1)
            blocks += [first] if singles else []
            for field, items in zip(many, rest, strict=True):
                given = (keys[field] != PADDING).float()[..., None]
                items = items * given
                lengths = given.sum(1)
                lists[field] = _Items(items[..., : self._dim], lengths)
                blocks.append((items.sum(1) / lengths.clamp(min=1))[:, None])
            order += singles + many
        rows = torch.cat(blocks, 1)
        rows = (
            rows if order == sorted(order) else rows.index_select(1, torch.tensor(order).argsort())
        )
        raw = self.head(_Fields(rows, self._dim, lists, numbers))
        return objective_of(self._schema).predict_torch(raw)
