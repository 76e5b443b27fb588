"""What a file remembers of its training rows, to explain scores and to measure drift."""

from typing import NamedTuple, Self

import numpy as np

from leanrec.features.schema import Schema
from leanrec.storage.section import Tree, blank, expect

BINS = 8
"""Among which a column's values are counted. The last is for the missing ones."""
_FULL = 255


class Profile(NamedTuple):
    """All but `pruned` have a line for each of the schema's columns."""

    importance: np.ndarray
    """Each column's share of the mean size of the rows' parts."""
    centres: np.ndarray
    """`[columns, outputs]`: its mean part, which counts as the baseline's."""
    salts: np.ndarray
    """What spreads its IDs over the bins most evenly."""
    shares: np.ndarray
    """`[columns, BINS]`: of its training values."""
    pruned: np.ndarray
    """For each field: the share of its training IDs that have no row."""

    @staticmethod
    def size_template(schema: Schema, outputs: int) -> Tree:
        """A state of the right size, for counting bytes."""
        columns = len(schema.columns)
        floats = columns * (1 + outputs) + len(schema.fields)
        return {"floats": blank("f2", floats), "bins": blank("u1", columns, 1 + BINS)}

    def state(self) -> Tree:
        """The stored form. A share is coded by its root, which keeps small ones apart."""
        floats = np.concatenate([self.importance, self.centres.ravel(), self.pruned])
        bins = np.column_stack([self.salts, np.rint(self.shares**0.5 * _FULL)])
        return {"floats": np.float16(floats.clip(-6e4, 6e4)), "bins": bins.astype(np.uint8)}

    @classmethod
    def from_state(cls, state: Tree, schema: Schema, outputs: int) -> Self:
        """Raises ValueError if the state does not suit the schema."""
        template = cls.size_template(schema, outputs).items()
        floats, bins = (expect(state[name], one.dtype, *one.shape) for name, one in template)
        columns = len(bins)
        importance, centres, pruned = np.split(
            np.float64(floats), [columns, columns * (1 + outputs)]
        )
        shares = (bins[:, 1:] / _FULL) ** 2
        shares /= np.maximum(shares.sum(1, keepdims=True), 1e-9)
        return cls(importance, centres.reshape(columns, outputs), bins[:, 0], shares, pruned)
