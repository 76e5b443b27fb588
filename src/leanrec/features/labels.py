"""What a model file says of its label. `objectives` gives it its meaning."""

from pydantic import BaseModel, ConfigDict


class Label(BaseModel):
    """A label column."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    positive: str = "1"
    negative: str = "0"
