"""What a model file says of a label. `objectives` gives it its meaning."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from leanrec.features.cells import Decimal
from leanrec.options import ObjectiveName

MAX_CLASSES = 1_000
MAX_LABELS = 32
_NEEDS = {
    "binary": (),
    "multiclass": ("classes",),
    "regression": ("mean", "spread"),
    "poisson": ("mean", "spread"),
    "tweedie": ("mean", "spread", "power"),
}


class Label(BaseModel):
    """A label column. What its objective has no use for is None."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    objective: ObjectiveName = "binary"
    positive: str | None = None
    negative: str | None = None
    """The two classes. A binary label without them is soft: a probability."""
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    mean: float | None = None
    """Of a number, in training."""
    spread: Annotated[float, Field(gt=0)] | None = None
    """The unit in which the network learns a number, so that no scale of it needs other options."""
    power: Annotated[float, Field(gt=1, lt=2)] | None = None
    """A Tweedie label's variance is in proportion to this power of its mean."""
    decimal: Decimal | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if any(getattr(self, name) is None for name in _NEEDS[self.objective]):
            raise ValueError("a label that lacks what its objective needs")
        return self
