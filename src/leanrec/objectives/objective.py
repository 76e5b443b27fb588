"""What training and scoring may ask about a label.

A network gives a *raw output*, and the link turns that into a *prediction*: the mean label of such
rows. Each loss is paired with its canonical link, as in a generalised linear model, so its gradient
is the prediction less the label, and its curvature is the label's variance at that prediction.

`labels`, `raw` and `weights` have a value for each row. A *group* of rows, such as those of one ID,
is known by how many `rows` it has and by the `sums` of their labels.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from leanrec.features.labels import Label
from leanrec.kernels.forward.link import predict
from leanrec.objectives.metrics import Weights

if TYPE_CHECKING:
    from torch import Tensor

# Priors on the change of scale and of level. A few hundred validation rows know less about the
# mean label than the training rows do, so they can barely move it.
_PRECISIONS = np.array([0.15, 0.04]) ** -2
_MOST_CALIBRATED_ROWS = 200_000


class Calibration(NamedTuple):
    """A calibrated raw output is `scale * raw + shift`."""

    scale: float
    shift: float


class Objective(ABC):
    """One kind of label. Its methods for tensors need no import of PyTorch."""

    kind: ClassVar[str]
    link: ClassVar[int]
    """The link, as `kernels.forward.link` numbers it."""
    loss_name: ClassVar[str]
    outputs: int = 1
    """Raw outputs for each row."""
    stratum_count: int

    def __init__(self, label: Label | None = None) -> None:
        self.label = label

    # The label.

    @abstractmethod
    def read(self, cells: pa.Array) -> np.ndarray:
        """The label column's cells as float32. Raises DataError for one that is no label."""

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """An int64 below `stratum_count` for each row. A sample should hold some of each."""

    @abstractmethod
    def check_varied(self, rows: float, total: float, which: str, mend: str) -> None:
        """Raise DataError if labels that sum to `total` leave nothing to learn or to measure."""

    # The link and the loss.

    def predict(self, raw: np.ndarray) -> np.ndarray:
        """The predictions, as float64."""
        return predict(self.link, raw)

    @abstractmethod
    def predict_torch(self, raw: "Tensor") -> "Tensor":
        """`predict`, for a tensor."""

    @abstractmethod
    def raw_of(self, means: Any) -> Any:
        """The raw outputs that predict `means`."""

    @abstractmethod
    def baseline(self, mean: float) -> float:
        """The finite raw output that a network starts from, given the mean training label."""

    @abstractmethod
    def sampling_shift(self, negative_rate: float) -> float:
        """What to add to raw outputs that were learned from only this share of the negatives."""

    @abstractmethod
    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Each row's loss in nats, as float64. A label may also be a prediction, or a mean."""

    @abstractmethod
    def variance(self, means: Any) -> Any:
        """The variance of labels with these means, which may be numbers, arrays or tensors."""

    def grad(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """The derivative of each row's loss by its raw output."""
        return self.predict(raw) - labels

    def hessian(self, raw: np.ndarray) -> np.ndarray:
        """The second derivative."""
        return self.variance(self.predict(raw))

    def grad_torch(self, labels: "Tensor", raw: "Tensor") -> "Tensor":
        return self.predict_torch(raw) - labels

    def hessian_torch(self, raw: "Tensor") -> "Tensor":
        return self.variance(self.predict_torch(raw))

    # Calibration and metrics.

    def calibrate(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights, scale: float | None = None
    ) -> Calibration:
        """The positive `scale`, unless it is given, and the `shift` that best fit the labels."""
        every = len(labels) // _MOST_CALIBRATED_ROWS + 1
        labels = labels[::every]
        raw = raw[::every].astype(np.float64)
        weights = np.ones(len(labels)) if weights is None else weights[::every]
        pivot = np.average(raw, weights=weights * self.hessian(raw) + 1e-12)
        inputs = np.array([raw - pivot, np.ones_like(raw)])
        change = np.array([0.0 if scale is None else scale - 1, 0.0])
        free = slice(0 if scale is None else 1, None)
        for _ in range(12):  # Newton's steps
            means = self.predict(raw + change[0] * inputs[0] + change[1])
            grad = np.einsum("in,n", inputs, weights * (means - labels)) + _PRECISIONS * change
            curve = np.einsum("in,jn", inputs * weights * self.variance(means), inputs)
            curve += np.diag(_PRECISIONS)
            step = np.linalg.solve(curve[free, free], grad[free]).clip(-0.3, 0.3)
            change[free] -= step
            change[0] = max(change[0], -0.9)
            if np.abs(step).max() < 2e-3:
                break
        return Calibration(float(1 + change[0]), float(change[1] - change[0] * pivot))

    def calibrated(self, labels: np.ndarray, raw: np.ndarray, weights: Weights) -> np.ndarray:
        """The raw outputs, calibrated on these same rows."""
        scale, shift = self.calibrate(labels, raw, weights)
        return scale * raw + shift

    def mean_loss(self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None) -> float:
        return float(np.average(self.loss(labels, raw), weights=weights))

    @abstractmethod
    def metrics(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None
    ) -> dict[str, float | None]:
        """The figures that `evaluate` gives. One that these rows leave undefined is None."""

    @abstractmethod
    def concordances(
        self, labels: np.ndarray, scores: np.ndarray, weights: Weights, groups: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """How well the scores order the labels, and the weight, of each group whose labels vary.

        1 is perfect and 0.5 is chance. Without `groups`, all the rows are one.
        """

    def concordance(self, labels: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
        """That of all the rows, or 0.5 if their labels do not vary."""
        values, _ = self.concordances(labels, scores, weights, None)
        return float(values[0]) if len(values) else 0.5

    # Groups of rows.

    @abstractmethod
    def telling_rows(self, rows: float, total: float) -> float:
        """How many of the rows, whose labels sum to `total`, limit what can be learned."""

    @abstractmethod
    def smoothed_means(self, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Each group's mean label, such that even an empty group has a finite raw output."""

    @abstractmethod
    def group_losses(self, rows: Any, sums: Any) -> np.ndarray:
        """Each group's summed loss, if its rows are predicted by their own mean label."""

    @abstractmethod
    def levels(self, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Each group's level as a counter feature, below `features.counters.LEVELS`."""
