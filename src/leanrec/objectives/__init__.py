"""The parsing, loss, link, calibration and metrics of each kind of label."""

from leanrec.features.labels import Label
from leanrec.features.schema import Schema
from leanrec.objectives.binary import Binary
from leanrec.objectives.multiclass import Multiclass
from leanrec.objectives.numbers import Poisson, Regression, Tweedie
from leanrec.objectives.objective import Objective
from leanrec.objectives.several import Several
from leanrec.objectives.single import SingleLabel

__all__ = [
    "KINDS",
    "Binary",
    "Multiclass",
    "Objective",
    "SingleLabel",
    "objective_for",
    "objective_of",
]

KINDS: dict[str, type[SingleLabel]] = {
    kind.kind: kind for kind in (Binary, Multiclass, Regression, Poisson, Tweedie)
}


def objective_for(labels: tuple[Label, ...]) -> Objective:
    """With no label it is that of a model of events, which tells them from sampled items."""
    parts = [KINDS[label.objective](label) for label in labels] or [Binary()]
    return parts[0] if len(parts) == 1 else Several(parts)


def objective_of(schema: Schema) -> Objective:
    """A model's objective."""
    return objective_for(schema.labels)
