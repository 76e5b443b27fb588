"""What training and scoring may ask about a model's labels.

A network gives *raw outputs*, and a link turns each into a *mean*: the mean label of such rows, in
the unit that the network learns it in. A *prediction* is that in the label's own units.

`raw` is `[rows]`, or `[rows, outputs]` if there are several. `labels` is float32 `[rows]`, or
`[rows, labels]` with NaN for a missing one. *Targets* are the labels as the means that a perfect
model would give, and so have the shape of `raw`. Only classes differ from their targets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from leanrec.kernels.forward.link import predict
from leanrec.objectives.metrics import HIGHER_IS_BETTER, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from leanrec.objectives.single import SingleLabel


class Calibration(NamedTuple):
    """A calibrated raw output is `scale * raw + shift`. Both have an entry for each output."""

    scale: np.ndarray
    shift: np.ndarray


class Known(NamedTuple):
    """One label's objective, and the `rows` that have that label, as it takes them."""

    objective: "SingleLabel"
    rows: np.ndarray | slice
    labels: np.ndarray
    raw: np.ndarray
    weights: Weights


class Objective(ABC):
    """One label or several. Its methods for tensors need no import of PyTorch."""

    loss_name: str
    parts: Sequence["SingleLabel"]
    """Each label's own objective."""
    names: list[str]
    """Of the outputs, as `predict` writes them."""
    links: np.ndarray
    """Each label's, as `kernels.forward.link` takes them."""

    @property
    def outputs(self) -> int:
        return len(self.names)

    def shaped(self, values: Any) -> Any:
        """An array or a tensor of `[rows, outputs]`, in the shape of `raw`."""
        return values.reshape(-1) if len(self.names) == 1 else values

    # The labels.

    @abstractmethod
    def joined(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """The `labels`, from what each of the `parts` has read."""

    @abstractmethod
    def columns(self, labels: np.ndarray) -> list[np.ndarray]:
        """The reverse of `joined`."""

    @abstractmethod
    def known(self, labels: np.ndarray, raw: np.ndarray, weights: Weights) -> Iterator[Known]:
        """Each label with its own rows."""

    @abstractmethod
    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Labels that are targets already stay as they are."""

    def high(self, labels: np.ndarray) -> np.ndarray:
        """1 where the first label is positive or above its mean, and otherwise 0.

        Samples hold some rows of each kind, and counters count them.
        """
        return self.parts[0].is_high(self.columns(labels)[0]).astype(np.int64)

    def target_sums(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`[2, outputs]`: the weighted sum of each output's targets, and the weight of those."""
        pairs = zip(self.parts, self.columns(labels), strict=True)
        known = ((part, own, ~np.isnan(own)) for part, own in pairs)
        return np.hstack([part.sums(own[rows], weights[rows]) for part, own, rows in known])

    # The link and the loss.

    def predict(self, raw: np.ndarray) -> np.ndarray:
        """The predictions, as float64."""
        return predict(self.links, raw)

    @cached_property
    def _unit_links(self) -> np.ndarray:
        links = self.links.copy()
        links["centre"] = 0
        links["spread"] = 1
        return links

    def means(self, raw: np.ndarray) -> np.ndarray:
        """As float64."""
        return predict(self._unit_links, np.ascontiguousarray(raw))

    @abstractmethod
    def predict_torch(self, raw: "Tensor") -> "Tensor":
        """`predict`, for a tensor."""

    @abstractmethod
    def raw_of(self, predictions: np.ndarray) -> np.ndarray:
        """The finite raw outputs that give these predictions, or come nearest."""

    @abstractmethod
    def baseline(self, means: np.ndarray) -> np.ndarray:
        """The `[outputs]` that a network starts from, given the mean of each one's targets."""

    @abstractmethod
    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Each row's loss in nats, as float64. It is never negative."""

    @abstractmethod
    def grad_torch(self, targets: "Tensor", raw: "Tensor") -> "Tensor":
        """The derivative of each row's loss by its raw outputs."""

    @abstractmethod
    def spread_torch(self, raw: "Tensor", signs: "Tensor") -> "Tensor":
        """Random `signs` of the shape of `raw`, given the covariance of the loss's curvature."""

    # Calibration and metrics.

    @abstractmethod
    def calibrate(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights, scale: np.ndarray | None = None
    ) -> Calibration:
        """The positive `scale`, unless it is given, and the `shift` that best fit the labels."""

    def calibrated(self, labels: np.ndarray, raw: np.ndarray, weights: Weights) -> np.ndarray:
        """The raw outputs, calibrated on these same rows."""
        scale, shift = self.calibrate(labels, raw, weights)
        return scale * raw + shift

    def mean_loss(self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None) -> float:
        return float(np.average(self.loss(labels, raw), weights=weights))

    @abstractmethod
    def metrics(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None
    ) -> dict[str, Any]:
        """The figures that `evaluate` gives. One that these rows leave undefined is None."""

    def headline(self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None) -> np.ndarray:
        """Each label's `kept_metrics`, end to end. One that is undefined is 0."""
        figures = []
        for part, _, *own in self.known(labels, raw, weights):
            found = part.metrics(*own)  # type: ignore[arg-type]
            figures += [found[name] or 0 for name in part.kept_metrics]
        return np.array(figures, float)

    @property
    def recorded(self) -> list[str]:
        """The names of the `headline` figures."""
        return [name for part in self.parts for name in part.kept_metrics]

    @property
    def directions(self) -> np.ndarray:
        """1 for each of those that is better when higher, and otherwise -1."""
        return np.where(np.isin(self.recorded, HIGHER_IS_BETTER), 1, -1)

    def grouped(self, figures: Sequence[dict[str, Any]], **whole: Any) -> dict[str, Any]:
        """A result, from each label's figures and those of the `whole`."""
        if len(self.parts) == 1:
            return whole | figures[0]
        names = (part.label.name for part in self.parts)
        return whole | {"labels": dict(zip(names, figures, strict=True))}
