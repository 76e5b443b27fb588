"""Where a model file's bytes went."""

from typing import NamedTuple, cast

import numpy as np

from leanrec.features.catalogue import ITEM, USER
from leanrec.modelfile.contents import ModelFile, StoredEmbedder
from leanrec.results import Accounts, ColumnBytes, Parts
from leanrec.storage import section


def _apportion(total: int, weights: np.ndarray) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    weights = weights if weights.sum() else np.ones(len(weights))
    return (
        np.diff(np.rint(np.cumsum(weights) / weights.sum() * total), prepend=0).astype(int).tolist()
    )


class _Spent(NamedTuple):
    """The bytes that an embedder's vocabularies share, and each one's IDs, and their bytes."""

    shared: int
    ids: list[int]
    keys: list[int]
    rows: list[int]


def _spent(embedder: StoredEmbedder) -> _Spent:
    index = embedder.index
    row_bits = np.zeros(len(index.starts) - 1)
    rows = 0
    shared = section.array_bytes(embedder.weights)
    for table in embedder.tables.values():
        if table.shape[0] == index.rows:
            row_bits += np.add.reduceat(table.row_bits(), index.starts[:-1])
            rows += section.array_bytes(table.state())
        else:
            shared += section.array_bytes(table.state())
    keys = _apportion(section.array_bytes(index.state()), index.bytes_by_vocabulary())
    return _Spent(shared, (np.diff(index.starts) - 1).tolist(), keys, _apportion(rows, row_bits))


def accounts(model: ModelFile, size: int) -> Accounts:
    """Bytes by part, which add up to `size`, and by column, which add up to keys and rows.

    Arrays are compressed across columns, so a column's bytes are its share of theirs.
    """
    schema = model.schema
    spending = list(map(_spent, model.embedders))
    if model.encoder:  # the users' queries, and then the items
        spending.insert(0, _spent(model.users) if model.users else _Spent(0, [0], [0], [0]))
        places = [(USER, 0), (ITEM, 0)]
        methods = ["adaptive", *model.methods]
    else:
        places = model.places
        methods = model.methods
    counters = schema.fields[len(schema.fields) - len(schema.counters) :]
    columns: dict[str, ColumnBytes] = {}
    joined = {name: join.key for join in schema.joins or () for name in join.columns}
    for fields, (embedder, place) in zip(schema.vocabularies, places, strict=True):
        spent = spending[embedder]
        first, *others = fields
        role: str = "cross" if len(first.columns) > 1 else schema.by_name[first.columns[0]].role
        columns[first.name] = {
            "role": "counter" if first in counters else role,
            "embedding": methods[embedder],
            "bytes": spent.keys[place] + spent.rows[place],
            "ids": spent.ids[place],
            "keys": spent.keys[place],
            "rows": spent.rows[place],
        }
        if first.columns[0] in joined and len(first.columns) == 1:
            columns[first.name]["joined_on"] = joined[first.columns[0]]
        for history in others:
            columns[history.name] = {
                **columns[first.name],
                "role": "list",
                "bytes": 0,
                "keys": 0,
                "rows": 0,
                "shares": first.name,
            }
    for name, role in (schema.dropped or {}).items():
        columns[name] = {"role": role, "embedding": "", "bytes": 0, "ids": 0, "keys": 0, "rows": 0}
    parts = {
        "keys": sum(sum(spent.keys) for spent in spending),
        "rows": sum(sum(spent.rows) for spent in spending),
        "shared_embedding": sum(spent.shared for spent in spending),
        **{name: model.sizes.get(name, 0) for name in ("dense", "catalogue", "counters", "joins")},
    }
    parts["header"] = size - sum(parts.values())
    return {"parts": cast(Parts, parts), "columns": columns}
