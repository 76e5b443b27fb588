"""The keys of each result, for an editor to complete. Results are plain dicts that JSON holds."""

from typing import Any, Literal, NotRequired, TypedDict

TITLES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "normalised_entropy": "normalised entropy",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R squared",
    "deviance": "deviance",
    "d2": "deviance explained",
    "calibration": "calibration",
    "recall": "recall",
    "ndcg": "NDCG",
    "coverage": "coverage",
}
"""What people call each metric."""


def heading(metric: str) -> str:
    """Its title at the start of a line."""
    return TITLES[metric][0].upper() + TITLES[metric][1:]


_Ranked = TypedDict(
    "_Ranked",
    {"recall@10": float, "ndcg@10": float, "popular_recall@10": float, "popular_ndcg@10": float},
    total=False,
)


class _OtherMetrics(TypedDict, total=False):
    accuracy: float
    rmse: float
    mae: float
    r2: float | None
    deviance: float
    d2: float | None
    labels: dict[str, dict[str, Any]]


class Metrics(_Ranked, _OtherMetrics):
    """`Model.metrics`: quality on the validation rows, before the model learned them.

    Each objective has two figures of its own. With several labels, `labels` has each one's.
    A retriever also has recall and NDCG among all the items, and those of the popular items.
    """

    rows: int
    auc: float
    log_loss: float


class _Ranking(TypedDict):
    rows: int
    auc: float | None


class Quality(_Ranking, _OtherMetrics):
    """Quality on labelled rows. A figure is None where the rows leave it undefined.

    Each objective has its own keys, and with several labels, `labels` has each one's figures.
    `normalised_entropy` is the log loss over that of the base rates. `r2` and `d2` are the share of
    a constant's loss that the model saves. `calibration` is the predicted over the actual mean.
    """

    average_precision: float | None
    log_loss: float
    normalised_entropy: float | None
    calibration: float | None


class LabelledEvaluation(Quality):
    """`evaluate` on labelled rows.

    `gauc` is the mean AUC within groups. `unseen` is each field's share of IDs or numbers that
    training did not have, and `shift` the share of each column's values that have moved since.
    `by` has the figures of each slice.
    """

    gauc: float | None
    unseen: dict[str, float]
    shift: dict[str, float]
    by: NotRequired[dict[str, Quality]]


_AtTen = TypedDict("_AtTen", {"recall@10": float, "ndcg@10": float, "coverage": float})


class PopularQuality(_AtTen):
    """The figures of recommending the most popular items to everyone."""

    auc: float


class EventEvaluation(_Ranking, _AtTen):
    """`evaluate` on events: means over users. With another `k`, the keys end in that number.

    `coverage` is the share of the catalogue that is among any user's `k` best.
    """

    users: int
    unknown_users: int
    popular: PopularQuality


class Evaluation(LabelledEvaluation, EventEvaluation):
    """The keys of both kinds, since only the model's file says which kind `evaluate` gives."""


class Recommendation(TypedDict):
    """One item for one user. `rank` starts at 1, and `score` is not a probability."""

    user: Any
    rank: int
    item: Any
    score: float


class SimilarItem(TypedDict):
    """An item that is like another. `score` is the cosine of their vectors."""

    rank: int
    item: Any
    score: float


class Recipe(TypedDict):
    """The options that made a model, with nothing left open but `epochs` and `dropout`."""

    model: str
    embedding: str
    dim: int
    hidden: list[int]
    batch_size: int
    min_count: int
    lr: float
    l2: float
    epochs: int | None
    dropout: float | None
    columns: dict[str, str]


class Parts(TypedDict):
    """The bytes of each part of a model file. They add up to its size."""

    keys: int
    rows: int
    shared_embedding: int
    dense: int
    catalogue: int
    counters: int
    joins: int
    header: int


class ColumnBytes(TypedDict):
    """A column's `bytes`, which are those of its `keys` and its `rows`, and its number of `ids`.

    A column that uses another's embedding takes no bytes, and `shares` names that other. One from a
    side table has its key as `joined_on`.
    """

    role: str
    embedding: str
    bytes: int
    ids: int
    keys: int
    rows: int
    shares: NotRequired[str]
    joined_on: NotRequired[str]


class Accounts(TypedDict):
    """Where a model file's bytes went."""

    parts: Parts
    columns: dict[str, ColumnBytes]


class Inspection(Accounts):
    """`Model.inspect`. `engine` is what scores the model: the kernels alone, or PyTorch.

    `float32_bytes` is the size of the same network with a plain table. `held_out_rows` are those
    of the `training_rows` that were learned after `validation` was measured on them.
    `importance` is each column's share of the parts that `explain` gives. `folded` has the side
    columns that are folded into each key, and `dropped` the columns that the search left out.
    """

    bytes: int
    float32_bytes: int
    format_version: int
    engine: Literal["kernel", "torch"]
    label: str | None
    objectives: dict[str, str]
    outputs: list[str]
    importance: dict[str, float]
    folded: dict[str, list[str]]
    dropped: list[str]
    training_rows: int
    held_out_rows: int
    validation: Metrics
    recipe: Recipe


class Slice(_Ranking, _OtherMetrics):
    """`Quality` on some of the rows. If there are none, it lacks the last three figures."""

    log_loss: float | None
    average_precision: NotRequired[float | None]
    normalised_entropy: NotRequired[float | None]
    calibration: NotRequired[float | None]


class Measures(Quality):
    """`Quality`, with a 95% interval for the comparison's `metric`, such as `auc_interval`.

    With several labels, those figures are the first one's. `loss` is that of all of them.

    `slices` are the rows whose rarest ID was `frequent`, `rare` and `unseen` in training.
    `reliability` is the predicted and the actual mean in each tenth of the scores.
    """

    loss: float
    auc_interval: list[float]
    slices: dict[str, Slice]
    reliability: list[list[float]]


class ComparedModel(Measures, Accounts):
    """One method at one budget. It took `seconds` to train, and `command` trains it again."""

    embedding: str
    budget: int
    bytes: int
    seconds: float
    recipe: Recipe
    command: str


class Skipped(TypedDict):
    """A method that could not be trained at a budget."""

    embedding: str
    budget: int
    reason: str


class Comparison(TypedDict):
    """`compare`. `best` is an index into `models`, and `command` trains that model."""

    label: str
    metric: str
    training_rows: int
    measured_rows: int
    measured_on: str
    models: list[ComparedModel]
    skipped: list[Skipped]
    best: int
    command: str
