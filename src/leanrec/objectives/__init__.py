"""The parsing, loss, link, calibration and metrics of each kind of label."""

import pyarrow as pa

from leanrec.features.schema import Schema
from leanrec.objectives.binary import Binary
from leanrec.objectives.objective import Objective

__all__ = ["Binary", "Objective", "infer_objective", "objective_of"]


def objective_of(schema: Schema) -> Objective:
    """A model's objective. A model of events has no label, and tells them from sampled items."""
    return Binary(schema.label)


def infer_objective(name: str, cells: pa.Array, positive: str | None) -> Objective:
    """The objective of the label column whose distinct values are `cells`."""
    return Binary.infer(name, cells, positive)
