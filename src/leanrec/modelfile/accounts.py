"""Where a model file's bytes went."""

from typing import Any

import numpy as np

from leanrec.modelfile.contents import ModelFile
from leanrec.nn import Embedder
from leanrec.nn.mixed import parts
from leanrec.storage import section
from leanrec.storage.packed import PackedRows


def _apportion(total: int, weights: np.ndarray) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    weights = weights if weights.sum() else np.ones(len(weights))
    return (
        np.diff(np.rint(np.cumsum(weights) / weights.sum() * total), prepend=0).astype(int).tolist()
    )


def _spent(embedder: Embedder) -> tuple[int, list[dict[str, int]]]:
    """The bytes that all its vocabularies share, and each one's IDs, key bytes and row bytes."""
    index = embedder.index
    state = embedder.state()
    row_bits = np.zeros(len(index.starts) - 1)
    rows = 0
    for name, table in embedder.layer.named_children():
        if isinstance(table, PackedRows) and table.shape[0] == index.rows:
            row_bits += np.add.reduceat(table.row_bits(), index.starts[:-1])
            rows += section.array_bytes(state["tables"][name][1])
    keys = section.array_bytes(state["keys"])
    shares = zip(
        (np.diff(index.starts) - 1).tolist(),
        _apportion(keys, index.bytes_by_vocabulary()),
        _apportion(rows, row_bits),
        strict=True,
    )
    shared = section.array_bytes(state) - keys - rows
    return shared, [dict(zip(("ids", "keys", "rows"), share, strict=True)) for share in shares]


def accounts(model: ModelFile, size: int) -> dict[str, Any]:
    """Bytes by part, which add up to `size`, and by column, which add up to keys and rows.

    Arrays are compressed across columns, so a column's bytes are its share of theirs.
    """
    schema = model.schema
    methods, choices = model.recipe.methods(model.schema)
    shared, spending = zip(*map(_spent, parts(model.network.embedder)), strict=True)
    roles = {column.name: column.role for column in schema.columns}
    columns = {}
    counters = schema.fields[len(schema.fields) - len(schema.counters) :]
    for fields, choice in zip(schema.vocabularies, choices, strict=True):
        spent: dict[str, Any] = spending[choice].pop(0)
        for field in fields:
            role: str = "cross" if len(field.columns) > 1 else roles[field.columns[0]]
            role = "counter" if field in counters else role
            total = spent["keys"] + spent["rows"]
            columns[field.name] = {
                "role": role,
                "embedding": methods[choice],
                "bytes": total,
                **spent,
            }
            spent = spent | {"keys": 0, "rows": 0, "shares": fields[0].name}
    by_part = {part: sum(column[part] for column in columns.values()) for part in ("keys", "rows")}
    by_part |= {"shared_embedding": sum(shared), "dense": model.sizes["dense"]}
    by_part |= {name: model.sizes.get(name, 0) for name in ("catalogue", "counters")}
    return {"parts": by_part | {"header": size - sum(by_part.values())}, "columns": columns}
