"""Noticing a column in which a model knows none of the IDs that it is given."""

import logging
from collections.abc import Callable, Collection

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.features.schema import Inputs, Schema

SIZEABLE = 100
"""Fewer IDs than this can all be new by chance."""

_log = logging.getLogger(__name__)


def watched_fields(schema: Schema, keyless: Collection[int]) -> list[int]:
    """The fields of ID columns, but for those in which the model has kept no key to know."""
    return [
        at
        for at, field in enumerate(schema.fields)
        if at not in keyless
        and len(field.columns) == 1
        and schema.by_name[field.columns[0]].role in ("categorical", "list")
    ]


def warn_of_new_columns(schema: Schema, watched: list[int], unseen: np.ndarray) -> None:
    """`unseen` counts each field's IDs that have no row, and all its IDs."""
    for at in watched:
        if unseen[0, at] == unseen[1, at] >= SIZEABLE:
            _log.warning(
                "Column %r: all %s of its IDs are unseen, so it does not tell these rows apart. "
                "Check that they are written as they were in training.",
                schema.fields[at].name,
                f"{unseen[1, at]:,}",
            )


class NewColumns:
    """Scores batches, and counts their unseen IDs only while some column may be wholly new."""

    def __init__(
        self,
        schema: Schema,
        watched: list[int],
        raw: Callable[[Inputs, np.ndarray | None], np.ndarray],
    ) -> None:
        self._raw = raw
        self._fields = watched
        self.unseen = np.zeros((2, len(schema.fields)), np.int64)

    def _in_doubt(self, unseen: np.ndarray) -> bool:
        return bool(np.any(unseen[0, self._fields] == unseen[1, self._fields]))

    def raw(self, inputs: Inputs) -> np.ndarray:
        first = next(iter(inputs.values()))
        rows = len(first.offsets) - 1 if isinstance(first, Ragged) else len(first)
        if rows > 10 * SIZEABLE and self._in_doubt(self.unseen):
            # A few rows settle most columns, at far less cost than counting a whole batch.
            head = {
                name: one.slice(0, SIZEABLE) if isinstance(one, Ragged) else one[:SIZEABLE]
                for name, one in inputs.items()
            }
            counts = self.unseen.copy()
            self._raw(head, counts)
            if not self._in_doubt(counts):
                self.unseen = counts
        return self._raw(inputs, self.unseen if self._in_doubt(self.unseen) else None)
