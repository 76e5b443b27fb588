"""What the objectives of one label share.

Each is a generalised linear model's: a link, and a variance that follows from the mean. The loss's
gradient and curvature follow from those two.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from leanrec.features.labels import Label
from leanrec.kernels.forward.link import LINK
from leanrec.objectives.metrics import Tally, Weights
from leanrec.objectives.objective import Calibration, Known, Objective
from leanrec.options import DataOptions

if TYPE_CHECKING:
    from torch import Tensor

# Priors on the change of scale and of level. A few hundred validation rows know less about the
# mean label than the training rows do, so they can barely move it.
PRECISIONS = np.array([0.15, 0.04]) ** -2
MOST_CALIBRATED_ROWS = 200_000


def listing(values: Sequence[str]) -> str:
    """The first few values, for a message."""
    more = ", ..." if len(values) > 6 else ""
    return ", ".join(repr(value[:40]) for value in values[:6]) + more


class SingleLabel(Objective):
    """The objective of one label. Only `read`, `targets` and `is_high` take a missing one."""

    kind: ClassVar[str]
    link: ClassVar[int]
    kept_metrics: ClassVar[tuple[str, str]]
    """The two metrics that a file keeps. The first is the one that people quote."""
    power = 1.0
    centre = 0.0
    spread = 1.0
    """A prediction is `centre + spread * mean`."""

    def __init__(self, label: Label, names: Sequence[str] = ("score",)) -> None:
        self.label = label
        self.parts = [self]
        self.names = list(names)
        link = self.link, 0, len(names), self.power, self.centre, self.spread
        self.links = np.array([link], LINK)

    # The label.

    @classmethod
    @abstractmethod
    def infer(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        """The objective of a column whose distinct `cells` fill `counts` training rows each."""

    @abstractmethod
    def read(self, cells: pa.Array) -> np.ndarray:
        """The cells as labels. Raises DataError for one that is neither a label nor missing."""

    @abstractmethod
    def is_high(self, labels: np.ndarray) -> np.ndarray:
        """A mask of the labels that are positive, or above the mean."""

    def contrasts(self, labels: np.ndarray) -> np.ndarray:
        """A few yes/no questions that between them say most about the labels, as lines of masks."""
        return self.is_high(labels)[None]

    def joined(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return columns[0]

    def columns(self, labels: np.ndarray) -> list[np.ndarray]:
        return [labels]

    def known(self, labels: np.ndarray, raw: np.ndarray, weights: Weights) -> Iterator[Known]:
        yield Known(self, slice(None), labels, raw, weights)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def sums(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`target_sums` of labels that are all known."""
        return np.array([[np.sum(weights * labels, dtype=float)], [weights.sum(dtype=float)]])

    # The link and the loss. Means may be arrays or tensors.

    @abstractmethod
    def means_torch(self, raw: "Tensor") -> "Tensor": ...

    @abstractmethod
    def variance(self, means: Any) -> Any:
        """The variance of labels with these means."""

    def slope(self, means: Any) -> Any:
        """The gradient is `(mean - label) * slope`. Under a canonical link that is 1."""
        return 1

    def _curvature(self, means: Any) -> Any:
        return self.variance(means) * self.slope(means) ** 2

    def predict_torch(self, raw: "Tensor") -> "Tensor":
        means = self.means_torch(raw)
        return means if (self.centre, self.spread) == (0, 1) else self.centre + self.spread * means

    def baseline(self, means: np.ndarray) -> np.ndarray:
        return self.raw_of(self.centre + self.spread * means[None], 1e-6)[0]

    @abstractmethod
    def raw_of(self, predictions: np.ndarray, margin: float = 1e-12) -> np.ndarray:
        """A mean is first kept `margin` away from the ends of its range."""

    def natural(self, raw: np.ndarray, whole: bool) -> np.ndarray:
        """A `whole` raw output, or else a part of one, as if the label's own unit were learned."""
        return raw

    def grad(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """The derivative of each row's loss by its raw output."""
        means = self.means(raw)
        return (means - self.targets(labels)) * self.slope(means)

    def hessian(self, raw: np.ndarray) -> np.ndarray:
        """The expected second derivative."""
        return self._curvature(self.means(raw))

    def grad_torch(self, targets: "Tensor", raw: "Tensor") -> "Tensor":
        means = self.means_torch(raw)
        return ((means - targets) * self.slope(means)).where(~targets.isnan(), 0)

    def spread_torch(self, raw: "Tensor", signs: "Tensor") -> "Tensor":
        return self._curvature(self.means_torch(raw)).sqrt() * signs

    # Calibration and metrics.

    def calibrate(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights, scale: np.ndarray | None = None
    ) -> Calibration:
        every = len(labels) // MOST_CALIBRATED_ROWS + 1
        labels = labels[::every]
        raw = raw[::every].astype(np.float64)
        weights = np.ones(len(labels)) if weights is None else weights[::every]
        masses = weights * self.hessian(raw) + 1e-12
        pivot = np.sum(masses * raw) / max(masses.sum(), 1e-12)
        inputs = np.array([raw - pivot, np.ones_like(raw)])
        change = np.array([0.0 if scale is None else scale[0] - 1, 0.0])
        free = slice(0 if scale is None else 1, None)
        for _ in range(12):  # Newton's steps
            means = self.means(raw + change[0] * inputs[0] + change[1])
            grads = weights * (means - labels) * self.slope(means)
            grad = np.einsum("in,n", inputs, grads) + PRECISIONS * change
            curve = np.einsum("in,jn", inputs * weights * self._curvature(means), inputs)
            curve += np.diag(PRECISIONS)
            step = np.linalg.solve(curve[free, free], grad[free]).clip(-0.3, 0.3)
            change[free] -= step
            change[0] = max(change[0], -0.9)
            if np.abs(step).max() < 2e-3:
                break
        return Calibration(1 + change[:1], change[1:] - change[0] * pivot)

    def pairs(self, labels: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What was predicted and what happened, whose means agree if the model is calibrated."""
        return self.centre + self.spread * self.means(raw), self.centre + self.spread * labels

    @abstractmethod
    def tally(self) -> Tally:
        """What gives the `metrics` of any number of rows, in bounded memory."""

    def metrics(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None
    ) -> dict[str, Any]:
        tally = self.tally()
        tally.add(labels, raw, np.ones(len(labels)) if weights is None else weights)
        return tally.figures()
