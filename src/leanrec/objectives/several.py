"""Several labels in one model. Each has its own run of the outputs, and their losses add up."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from leanrec.objectives.metrics import Weights
from leanrec.objectives.objective import Calibration, Known, Objective
from leanrec.objectives.single import SingleLabel

if TYPE_CHECKING:
    from torch import Tensor


class Several(Objective):
    """A row that lacks one label still teaches the others."""

    loss_name = "loss"

    def __init__(self, parts: Sequence[SingleLabel]) -> None:
        self.parts = parts
        self.names = [f"{name}_{part.label.name}" for part in parts for name in part.names]
        self.links = np.concatenate([part.links for part in parts])
        self.links["end"] = np.cumsum([part.outputs for part in parts])
        self.links["first"][1:] = self.links["end"][:-1]
        self._runs = [slice(*bounds) for bounds in self.links[["first", "end"]].tolist()]

    def _each(self, work: Callable[..., Any], *values: Any) -> list[Any]:
        """`work` on each part and its outputs of the `values`, as `[rows, its outputs]`."""
        return [
            work(part, *(part.shaped(one[:, run]) for one in values)).reshape(-1, part.outputs)
            for part, run in zip(self.parts, self._runs, strict=True)
        ]

    def _each_torch(self, work: Callable[..., Any], *values: "Tensor") -> "Tensor":
        import torch

        return torch.cat(self._each(work, *values), 1)

    def joined(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(columns, 1)

    def columns(self, labels: np.ndarray) -> list[np.ndarray]:
        return list(labels.T)

    def known(self, labels: np.ndarray, raw: np.ndarray, weights: Weights) -> Iterator[Known]:
        for part, run, own in zip(self.parts, self._runs, labels.T, strict=True):
            rows = ~np.isnan(own)
            own_weights = None if weights is None else weights[rows]
            yield Known(part, rows, own[rows], part.shaped(raw[:, run])[rows], own_weights)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        if labels.shape[1] == self.outputs:
            return labels
        pairs = zip(self.parts, labels.T, strict=True)
        return np.column_stack([part.targets(own) for part, own in pairs])

    def predict_torch(self, raw: "Tensor") -> "Tensor":
        return self._each_torch(lambda part, own: part.predict_torch(own), raw)

    def raw_of(self, predictions: np.ndarray) -> np.ndarray:
        return np.hstack(self._each(lambda part, own: part.raw_of(own), predictions))

    def baseline(self, means: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts, self._runs, strict=True)
        return np.concatenate([part.baseline(means[run]) for part, run in pairs])

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        losses = np.zeros(len(labels))
        for known in self.known(labels, raw, None):
            losses[known.rows] += known.objective.loss(known.labels, known.raw)
        return losses

    def grad_torch(self, targets: "Tensor", raw: "Tensor") -> "Tensor":
        return self._each_torch(lambda part, *own: part.grad_torch(*own), targets, raw)

    def spread_torch(self, raw: "Tensor", signs: "Tensor") -> "Tensor":
        return self._each_torch(lambda part, *own: part.spread_torch(*own), raw, signs)

    def calibrate(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights, scale: np.ndarray | None = None
    ) -> Calibration:
        found = [
            one.objective.calibrate(
                one.labels, one.raw, one.weights, None if scale is None else scale[run]
            )
            for one, run in zip(self.known(labels, raw, weights), self._runs, strict=True)
        ]
        return Calibration(*map(np.concatenate, zip(*found, strict=True)))

    def metrics(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None
    ) -> dict[str, Any]:
        figures = [
            one.objective.metrics(one.labels, one.raw, one.weights)
            for one in self.known(labels, raw, weights)
        ]
        return self.grouped(figures, rows=len(labels))
