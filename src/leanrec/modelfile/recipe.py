"""The choices that made a model, as its file keeps them."""

from pydantic import BaseModel, ConfigDict, Field

from leanrec.features.schema import Schema
from leanrec.options import Width


class StoredRecipe(BaseModel):
    """The fields are those of `TrainOptions`, with nothing left open."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    embedding: str
    dim: int = Field(ge=0, le=1024)
    hidden: tuple[Width, ...] = Field(max_length=16)
    batch_size: int
    min_count: int
    lr: float
    l2: float
    epochs: int | None = None
    dropout: float | None = None
    columns: dict[str, str] = {}

    def method_names(self, schema: Schema) -> list[str]:
        """The embedding method of each vocabulary, with its options."""
        names = []
        for fields in schema.vocabularies:
            given = (self.columns.get(":".join(field.columns)) for field in fields)
            names.append(next(filter(None, given), self.embedding))
        return names
