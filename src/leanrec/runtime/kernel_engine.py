"""A few plain rows to their logits in microseconds, for a model with a table and a fused head.

It does what `Schema.encode` and `Network` do, with the same kernels and so to the same digits.
"""

from collections.abc import Callable

import numpy as np

from leanrec.backbones import Network
from leanrec.features.counters import Counters
from leanrec.features.rows import PlainRows, RowReader
from leanrec.features.schema import Schema
from leanrec.kernels.forward import few
from leanrec.nn import Embedder, TableEmbedding
from leanrec.storage.packed import PackedRows

MOST_ROWS = 512


def _plan(schema: Schema, reader: RowReader) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `fields`, `sources` and `edges` of `few.table_rows`."""
    places = {column.name: (at, 0) for at, column in enumerate(reader.ids)}
    ranges = dict.fromkeys(places, (0, 0))
    edges = list[float]()
    for at, column in enumerate(reader.numeric):
        places[column.name] = (-1, at)
        ranges[column.name] = (len(edges), len(edges) + len(column.edges))
        edges += column.edges
    fields = []
    sources = list[tuple[int, ...]]()
    for at, (field, vocab) in enumerate(zip(schema.fields, schema.layout.vocabs, strict=True)):
        counter = at - len(schema.fields) + len(schema.counters)
        fields.append((vocab, counter, len(sources), len(sources) + len(field.columns)))
        sources += [(*places[name], field.part, *ranges[name]) for name in field.columns]
    return np.array(fields), np.array(sources), np.array(edges, float)


Quick = Callable[[PlainRows, np.ndarray], np.ndarray]
"""Rows to logits. It adds to the `[2, fields]` counts of IDs with no row, and of all IDs."""


def compile_quick(
    schema: Schema, reader: RowReader, network: Network, counters: Counters | None
) -> Quick | None:
    """The quick form of a loaded model, if it has one."""
    embedder = network.embedder
    fused = network.fused
    if not (fused and isinstance(embedder, Embedder) and network.side is None):
        return None
    layer = embedder.layer
    if not isinstance(layer, TableEmbedding) or type(layer).lookup is not TableEmbedding.lookup:
        return None
    assert isinstance(layer.table, PackedRows)
    counted = counters or Counters(embedder.index, np.empty(0, np.uint8))
    read = layer.table.reader()
    tables = *_plan(schema, reader), embedder.index.tables, counted.index.tables, counted.levels

    def logits(rows: PlainRows, unseen: np.ndarray) -> np.ndarray:
        found, places, bounds = few.table_rows(*rows, *tables, unseen)
        return few.few_logits(read(found), places, bounds, rows.size, *fused)

    return logits
