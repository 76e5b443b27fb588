"""A few plain rows to their scores in microseconds, for a model with a table and a simple sum.

The backbone is not written again here. It is run once on symbols, and if it only adds up the linear
term, the pairwise term and one dense tower, its weights go to a kernel that does the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones import Network
from leanrec.data.counters import Counters
from leanrec.data.rows import PlainRows, RowReader
from leanrec.data.schema import Schema
from leanrec.kernels import few
from leanrec.nn import Embedder, TableEmbedding
from leanrec.storage.packed import PackedRows

MOST_ROWS = 512
"""From here on, PyTorch's matrix products and threads win."""


@dataclass(frozen=True)
class _Sum:
    """A value of the backbone, as a symbol. Any other operation on it raises TypeError."""

    linear: int = 0
    pairwise: int = 0
    layers: tuple[tuple[Tensor, Tensor], ...] = ()
    rectified: bool = False

    def __add__(self, other: "_Sum") -> "_Sum":
        towers = [one for one in (self, other) if one.layers]
        if len(towers) > 1 or any(one.rectified or len(one.layers[-1][1]) > 1 for one in towers):
            return NotImplemented
        return _Sum(
            self.linear + other.linear, self.pairwise + other.pairwise, self.layers + other.layers
        )

    def relu_(self) -> "_Sum":
        return replace(self, rectified=True)

    def squeeze(self, dim: int) -> "_Sum":
        return self

    def float(self) -> "_Sum":
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any, kwargs: Any = None
    ) -> "_Sum":
        if function is not nn.functional.linear or args[0] != _Sum(0, 0, args[0].layers, True):
            return NotImplemented
        return _Sum(layers=(*args[0].layers, args[1:]))


class _Symbols:
    """Stands in for `Fields`."""

    numbers = None

    def linear(self) -> _Sum:
        return _Sum(linear=1)

    def pairwise(self) -> _Sum:
        return _Sum(pairwise=1)

    def through(self, layer: nn.Linear) -> _Sum:
        return _Sum(layers=((layer.weight, layer.bias),))


def _plan(schema: Schema, reader: RowReader) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `fields`, `sources` and `edges` of `few.table_rows`."""
    places = {column.name: (at, 0) for at, column in enumerate(reader.ids)}
    ranges, edges = dict.fromkeys(places, (0, 0)), list[float]()
    for at, column in enumerate(reader.numeric):
        places[column.name], ranges[column.name] = (
            (-1, at),
            (len(edges), len(edges) + len(column.edges)),
        )
        edges += column.edges
    fields, sources = [], list[tuple[int, ...]]()
    for at, (field, owner) in enumerate(zip(schema.fields, schema.layout.owners, strict=True)):
        counter = at - len(schema.fields) + len(schema.counters)
        fields.append((owner, counter, len(sources), len(sources) + len(field.columns)))
        sources += [(*places[name], field.part, *ranges[name]) for name in field.columns]
    return np.array(fields), np.array(sources), np.array(edges, float)


Quick = Callable[[PlainRows, np.ndarray], np.ndarray]
"""Rows to probabilities. It adds to the `[2, fields]` counts of IDs with no row, and of all IDs."""


def compile_quick(
    schema: Schema, reader: RowReader, network: Network, counters: Counters | None
) -> Quick | None:
    """The quick form of a loaded model, if it has one."""
    embedder, head = network.embedder, network.head
    if (
        not isinstance(embedder, Embedder)
        or type(embedder.layer).lookup is not TableEmbedding.lookup
    ):
        return None
    if network.side is not None or network.layout.numbers or network.device.type != "cpu":
        return None
    try:
        whole = head.backbone(_Symbols()) + _Sum()
    except (AttributeError, TypeError):
        return None
    table, scale = embedder.layer.table, head.scale.item()
    assert isinstance(table, PackedRows)
    terms = np.array([head.bias.item(), scale * whole.linear, scale * whole.pairwise, scale])
    widths = np.array([len(bias) for _, bias in whole.layers], np.int64)
    parts = [torch.cat([bias, weight.T.flatten()]) for weight, bias in whole.layers]
    weights = torch.cat([*parts, torch.zeros(few.SLACK)]).numpy()
    counted = counters or Counters(embedder.index, np.empty(0, np.uint8))
    tables = *_plan(schema, reader), embedder.index.tables, counted.index.tables, counted.levels
    read, shape = table.reader(), (len(schema.fields), network.dim)

    def score(rows: PlainRows, unseen: np.ndarray) -> np.ndarray:
        found, bounds = few.table_rows(*rows, *tables, unseen)
        return few.chances(read(found), bounds, *shape, terms, widths, weights)

    return score
