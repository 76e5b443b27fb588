"""Where a model file's bytes went."""

from typing import Any

import numpy as np

from leanrec.budget.modelfile import ModelFile
from leanrec.storage import section
from leanrec.storage.packed import PackedRows


def _apportion(total: int, weights: np.ndarray) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    weights = weights if weights.sum() else np.ones(len(weights))
    return (
        np.diff(np.rint(np.cumsum(weights) / weights.sum() * total), prepend=0).astype(int).tolist()
    )


def accounts(model: ModelFile, size: int) -> dict[str, Any]:
    """Bytes by part, which add up to `size`, and by column, which add up to keys and rows.

    Arrays are compressed across columns, so a column's bytes are its share of theirs.
    """
    embedder, schema = model.network.embedder, model.schema
    index, state = embedder.index, embedder.state()
    row_bits, own_rows = np.zeros(len(index.starts) - 1), 0
    for name, table in embedder.layer.named_children():
        if isinstance(table, PackedRows) and table.shape[0] == index.rows:
            row_bits += np.add.reduceat(table.row_bits(), index.starts[:-1])
            own_rows += section.array_bytes(state["tables"][name][1])
    keys = section.array_bytes(state["keys"])
    shared = section.array_bytes(state) - keys - own_rows
    parts = {
        "keys": keys,
        "rows": own_rows,
        "shared_embedding": shared,
        "dense": model.sizes["dense"],
    }
    parts["header"] = size - sum(parts.values())

    roles = {column.name: column.role for column in schema.columns}
    columns = {}
    for fields, ids, key_bytes, row_bytes in zip(
        schema.vocabularies,
        (np.diff(index.starts) - 1).tolist(),
        _apportion(keys, index.bytes_by_vocabulary()),
        _apportion(own_rows, row_bits),
        strict=True,
    ):
        for field in fields:
            role = "cross" if len(field.columns) > 1 else roles[field.columns[0]]
            spent = {"ids": ids, "keys": key_bytes, "rows": row_bytes}
            if field is not fields[0]:
                spent |= {"keys": 0, "rows": 0, "shares": fields[0].name}
            columns[field.name] = {"role": role, "bytes": spent["keys"] + spent["rows"], **spent}
    return {"parts": parts, "columns": columns}
