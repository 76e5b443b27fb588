"""Scoring labelled rows, and saying how good the scores are."""

from typing import Any

import numpy as np

from leanrec.backbones import Network
from leanrec.data import cells as reading
from leanrec.data.examples import Examples
from leanrec.data.labels import Label
from leanrec.data.schema import Schema
from leanrec.data.sources import Source, in_column
from leanrec.errors import DataError
from leanrec.kernels.hashing import MISSING
from leanrec.training import metrics
from leanrec.training.progress import progress


def _unseen(network: Network, examples: Examples) -> np.ndarray:
    """`[2, fields]`: how many IDs have no row of their own, and how many there are."""
    batch = examples.batch(np.arange(len(examples)))
    shared = ~network.embedder.has_row(batch.ids, batch.starts[examples.layout.first_fields])
    sizes = np.diff(batch.starts)
    fields, given = np.repeat(np.arange(len(sizes)), sizes), batch.ids != MISSING
    return np.array(
        [np.bincount(fields[mask], minlength=len(sizes)) for mask in (shared & given, given)]
    )


def evaluate(
    network: Network,
    schema: Schema,
    source: Source,
    label: Label,
    group: str | None,
    weight: str | None,
) -> dict[str, Any]:
    """The metrics of `metrics.summary`, GAUC by `group`, and each field's share of unseen IDs."""
    readers: dict[str, Any] = {"label": (label.name, label.read)}
    if group:
        readers["group"] = group, lambda cells: reading.keys(cells, whole=True)
    if weight:
        readers["weight"] = weight, reading.numbers
    names = [*schema.names, *(name for name, _ in readers.values())]
    parts: dict[str, list[np.ndarray]] = {name: [] for name in ("logit", *readers)}
    counts = np.zeros((2, len(schema.fields)))
    with progress("Scoring") as advance:
        for cells in source.filled_batches(names, [label.name]):
            for part, (name, read) in readers.items():
                with in_column(name):
                    parts[part].append(read(cells[name]))
            examples = schema.encode(cells)
            parts["logit"].append(network.logits(examples))
            counts += _unseen(network, examples)
            advance(len(examples))
    if not parts["logit"]:
        raise DataError(f"There are no rows in {source.where}.")
    whole = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    labels, logits, weights = whole["label"], whole["logit"], whole.get("weight")
    if weights is not None:
        with in_column(str(weight)):
            weights = reading.as_weights(weights)
    shares = (counts[0] / np.maximum(counts[1], 1)).tolist()
    return {
        **metrics.summary(labels, logits, weights),
        "gauc": metrics.grouped_auc(labels, logits, whole["group"], weights) if group else None,
        "unseen": {field.name: share for field, share in zip(schema.fields, shares, strict=True)},
    }
