"""The bodies of requests and answers."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

Id = StrictStr | StrictInt
Ids = Annotated[list[Id], Field(max_length=100_000)]
Value = Id | StrictBool | StrictFloat
Values = Annotated[list[Value], Field(max_length=10_000)]
Where = Annotated[dict[str, Value | Values], Field(max_length=32)]


class PredictRequest(BaseModel):
    """Raw rows. A cell is text, a number, a boolean, null, or for a list column a list of those."""

    rows: list[dict[str, Any]]


class Scores(BaseModel):
    """Each row's prediction, in order, or a list of them if the model has several `outputs`.

    A label of classes also has each row's likeliest, as `prediction` or `prediction_LABEL`.
    """

    model_config = ConfigDict(extra="allow")

    scores: list[float] | list[list[float]]
    outputs: list[str] | None = None


class RecommendRequest(BaseModel):
    """The best items for a `user`, or for a `history` of items from the oldest on, or for both.

    With neither, they are the popular items. `where` gives the values that columns may have.
    """

    model_config = ConfigDict(extra="forbid")

    user: Id | None = None
    k: int = Field(10, ge=1, le=10_000)
    candidates: Ids | None = None
    history: Ids | None = None
    exclude: Ids | None = None
    where: Where | None = None


class SimilarRequest(BaseModel):
    """The items that are most like one item."""

    model_config = ConfigDict(extra="forbid")

    item: Id
    k: int = Field(10, ge=1, le=10_000)
    candidates: Ids | None = None
    where: Where | None = None


class Recommendation(BaseModel):
    """A score ranks one user's items, and is not a probability."""

    item: Id
    rank: int
    score: float


class Recommendations(BaseModel):
    """The best first."""

    items: list[Recommendation]


class Health(BaseModel):
    """`loads` counts the model files that this worker has loaded."""

    status: str
    model_bytes: int
    loads: int


class Refusal(BaseModel):
    """What was wrong with the request."""

    detail: str
