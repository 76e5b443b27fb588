"""Bounds on the scratch memory that a bundle's kernels take, in bytes.

They are generous, as memory that is never touched costs nothing. Were one too small, a call would
return an error: the kernels check each array that they take.
"""

import numpy as np

from leanrec.features.catalogue import Catalogue
from leanrec.features.schema import MAX_LIST_LENGTH, Schema
from leanrec.kernels.bundle.retriever import Encoder
from leanrec.kernels.bundle.rows import Costs
from leanrec.kernels.bundle.vectors import TOGETHER, Embedding
from leanrec.kernels.compiler.scratch import LINE
from leanrec.kernels.forward.head import Head
from leanrec.kernels.forward.joins import JoinPlan
from leanrec.kernels.forward.layers import Layers

_GAPS = 64 * LINE  # between a call's arrays


def _of_table(width: int) -> int:
    return 32 * (24 + 4 * width)


def _of_layers(layers: Layers) -> int:
    """For one row."""
    return int(4 * layers.shapes[:, :2].sum() + LINE * len(layers.shapes))


def _of_vectors(embedding: Embedding) -> int:
    return _of_table(embedding.width) + TOGETHER * 2 * _of_layers(embedding.decoder.layers)


def of_scorer(schema: Schema, embedding: Embedding, head: Head, joins: JoinPlan) -> Costs:
    """For `kernels.bundle.scoring`."""
    fields = len(schema.fields)
    columns = len(schema.columns)
    lists = len(schema.layout.lists)
    item = 72 + 4 * embedding.width
    ids = fields + lists + (columns if lists else 0) + joins.most_items
    units = int(head.widths.max(initial=0))
    first_layer = fields * (100 + units) if units else 0
    dense = 8 * units + 4 * (head.dim + head.products + 2 * head.numbers) + 8 * len(head.terms)
    row = ids * item + 32 * columns + 24 * fields + first_layer + dense + 512
    fixed = _GAPS + _of_vectors(embedding) + (LINE + 32) * fields + 8 * embedding.width
    return Costs(fixed, row, item, MAX_LIST_LENGTH)


def of_retriever(catalogue: Catalogue, encoder: Encoder) -> Costs:
    """For `kernels.bundle.recommending`, which takes its rows one at a time."""
    views = 4 * len(encoder.decays) * (2 * encoder.dim + 1)
    query = views + _of_layers(encoder.layers) + _of_table(encoder.dim) + 8 * encoder.dim
    item = 16 + 4 * encoder.dim
    return Costs(_GAPS + query + len(catalogue.ids), LINE + item, item, MAX_LIST_LENGTH)


def of_opening(catalogue: Catalogue, embedding: Embedding) -> int:
    """For making a retriever's item vectors."""
    features = int(np.diff(catalogue.features.offsets).max()) if catalogue.features else 0
    return _GAPS + _of_vectors(embedding) + (4 * TOGETHER + features) * (4 * embedding.width + 8)
