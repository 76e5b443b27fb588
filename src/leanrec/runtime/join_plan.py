"""A file's side tables, laid out for the kernel that joins plain rows."""

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.features.rows import RowReader
from leanrec.kernels.forward.joins import JOINED, JoinPlan
from leanrec.modelfile.contents import ModelFile
from leanrec.storage.keyindex import KeyIndex


def join_plan(model: ModelFile) -> tuple[JoinPlan, KeyIndex]:
    """For the columns in the order in which a `RowReader` gives them, and the index of all keys."""
    reader = RowReader(model.schema)
    ids = [column.name for column in reader.ids]
    index = KeyIndex.joined([table.index for table in model.side_tables])
    described = dict.fromkeys(model.schema.names, (-1, 0, 0, 0, False))
    codes: list[np.ndarray] = []
    lists = [Ragged(np.empty(0, np.int64), np.zeros(1, np.int64))]
    floats = [np.empty(0)]
    for at, table in enumerate(model.side_tables):
        for name, (own_codes, values) in table.columns.items():
            is_list = isinstance(values, Ragged)
            if name in ids:
                first_value = sum(len(one.offsets) - 1 for one in lists)
                lists.append(values if is_list else Ragged(values, np.arange(len(values) + 1)))  # type: ignore[arg-type]
            else:
                first_value = sum(map(len, floats))
                floats.append(np.asarray(values))
            first_code = sum(map(len, codes)) - int(index.starts[at])
            described[name] = at, ids.index(table.key), first_code, first_value, is_list
            codes.append(own_codes)
    items, offsets = Ragged.join(lists)
    plan = JoinPlan(
        np.array([described[name] for name in ids], JOINED),
        np.array([described[column.name] for column in reader.numeric], JOINED),
        np.concatenate(codes),
        offsets,
        items,
        np.concatenate(floats),
        sum(int(np.diff(one.offsets).max(initial=0)) for one in lists),
    )
    return plan, index
