"""Reading a table of items and their side features."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from leanrec.dataset.infer import roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.scan import Scanned, scan_whole, separators
from leanrec.errors import DataError
from leanrec.features.cells import in_column
from leanrec.features.names import plain
from leanrec.io.sources import Source
from leanrec.kernels.ids.hashing import MISSING
from leanrec.objectives import Objective
from leanrec.options import DataOptions

_log = logging.getLogger(__name__)


@dataclass
class Items:
    """Row `rows[n]` of the table has the feature `features[n]`, which is below `count`."""

    ids: Scanned
    rows: np.ndarray
    features: np.ndarray
    count: int


def read_items(data: Any, item: str, options: DataOptions, objective: Objective) -> Items:
    """Each ID, list item or bucket of a number that at least two items share is a feature."""
    source = Source(data, [item], options.model_copy(update={"names": ()}))
    item = source.names[0] if source.supplied_header else item
    item = source.name(item)
    given: dict[str, Any] = {
        plain(name): role
        for role in ("categorical", "numeric", "list", "ignore")
        for name in getattr(options, role)
    }
    names = [
        n for n in source.names if n == item or (n.strip() and given.get(plain(n)) != "ignore")
    ]
    lists = {name for name, kind in source.kinds.items() if kind.endswith("seq")}
    lists |= {name for name in names if given.get(plain(name)) == "list"}
    singles = {item, *(name for name in names if plain(name) in given)} - lists
    chunk = scan_whole(source, separators(source, names, lists, singles), [item], lambda _: None)
    columns = {name: chunk[name] for name in names}
    ids = columns.pop(item)
    rows = []
    features = []
    count = 0
    used = []
    for name, column in columns.items():
        counts = np.bincount(column.codes, minlength=len(column.keys))
        label_counts = LabelCounts(counts, np.zeros(len(counts)), objective)
        with in_column(name):
            feature = roles.describe(column, label_counts, given.get(plain(name)), options)
            keys = feature.keys(column.cells)[0][column.codes]
        _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        kept = (counts[numbers] > 1) & (keys != MISSING)
        if not kept.any():
            _log.info("Left out %r of the items: no two share a value.", name)
            continue
        item_rows = np.arange(chunk.rows)
        if column.offsets is not None:
            item_rows = item_rows.repeat(np.diff(column.offsets))
        rows.append(item_rows[kept])
        features.append(count + np.unique(numbers[kept], return_inverse=True)[1])
        count = int(features[-1].max()) + 1
        used.append(f"{name} ({feature.role})")
    if not used:
        raise DataError(f"No column of {source.where} holds a feature that items share.")
    _log.info("Item features: %s.", ", ".join(used))
    return Items(ids, np.concatenate(rows), np.concatenate(features), count)
