"""A label of several classes: an output for each, the softmax, and the log loss."""

import logging
import re
import unicodedata
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features.labels import MAX_CLASSES, Label
from leanrec.kernels.forward.link import SOFTMAX
from leanrec.objectives.metrics import Sums, Tally, Weights, ratio
from leanrec.objectives.objective import Calibration
from leanrec.objectives.single import MOST_CALIBRATED_ROWS, PRECISIONS, SingleLabel, listing
from leanrec.options import DataOptions

if TYPE_CHECKING:
    from torch import Tensor

_WHOLE = re.compile(r"^\+?(-?\d+)[.,]0+$")
_CONTRASTS = 4

_log = logging.getLogger(__name__)


def _tidy(word: str) -> str:
    return _WHOLE.sub(r"\1", unicodedata.normalize("NFC", word.strip()))


def _meaning(word: str) -> str:
    """One spelling for `Cat` and `cat`. The letters `A` and `a` are two classes."""
    return unicodedata.normalize("NFKC", word).casefold() if len(word) > 1 else word


def _order(word: str) -> tuple[float, str]:
    """Integers by value, and then text."""
    return (float(word), word) if re.fullmatch(r"-?\d{1,300}", word) else (np.inf, word)


class Multiclass(SingleLabel):
    """A label is its class's place among the classes, and a prediction is their probabilities."""

    kind = "multiclass"
    link = SOFTMAX
    loss_name = "log loss"
    kept_metrics = "log_loss", "accuracy"
    new_class: float | None = None
    """What a class that the model lacks is read as, if it is not to be refused."""

    def __init__(self, label: Label) -> None:
        self.classes = label.classes or ()
        super().__init__(label, [f"score_{name}" for name in self.classes])

    @classmethod
    def infer(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        """Each class is named by its commonest spelling."""
        spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        head = reading.text(cells[: 10 * MAX_CLASSES]).to_pylist()
        for word, count in zip(map(_tidy, head), counts.tolist(), strict=False):
            spellings[_meaning(word)][word] += count
        classes = sorted(
            (max(sorted(one), key=one.__getitem__) for one in spellings.values()), key=_order
        )
        if len(classes) > MAX_CLASSES:
            raise DataError(
                f"it has over {MAX_CLASSES:,} classes, which is the limit. Check --label or, to "
                "choose among many items, train with --user and --item"
            )
        if len(classes) < 2:
            raise DataError(
                f"it has only one class, {listing(classes)}. Check --label and the data"
            )
        lone = [word for word in classes if sum(spellings[_meaning(word)].values()) == 1]
        if lone:
            _log.warning(
                "Column %r: only one row has %s. Each such value is a class: check for typos.",
                name,
                listing(lone),
            )
        return cls(Label(name=name, objective="multiclass", classes=tuple(classes)))

    def read(self, cells: pa.Array) -> np.ndarray:
        distinct = reading.text(cells).dictionary_encode()
        places: dict[str, float] = dict.fromkeys(reading.NOT_A_NUMBER, np.nan)
        places |= {_meaning(name): at for at, name in enumerate(self.classes)}
        words = list(map(_tidy, distinct.dictionary.to_pylist()))
        labels = [places.get(_meaning(word), self.new_class) for word in words]
        if None in labels:
            raise DataError(
                f"{words[labels.index(None)][:40]!r} is none of the model's classes "
                f"({listing(self.classes)}). To add a class, train anew"
            )
        return np.array(labels, np.float32)[distinct.indices.to_numpy()]

    def is_high(self, labels: np.ndarray) -> np.ndarray:
        """Classes have no order, so this only tells every second one from the rest."""
        return labels % 2 == 1

    def contrasts(self, labels: np.ndarray) -> np.ndarray:
        commonest = np.argsort(-np.bincount(labels.astype(np.intp)), kind="stable")
        return labels == commonest[:_CONTRASTS, None]

    def targets(self, labels: np.ndarray) -> np.ndarray:
        if labels.ndim == 2:
            return labels
        return (labels[:, None] == np.arange(self.outputs, dtype=np.float32)) + 0 * labels[:, None]

    def sums(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels.astype(np.intp), weights, self.outputs)
        return np.array([counts, np.full(self.outputs, counts.sum())])

    def means_torch(self, raw: "Tensor") -> "Tensor":
        return raw.softmax(1)

    def raw_of(self, predictions: np.ndarray, margin: float = 1e-30) -> np.ndarray:
        return np.log(np.maximum(predictions, margin))

    def variance(self, means: Any) -> Any:
        """Of each class alone."""
        return means * (1 - means)

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        own = self.means(raw)[np.arange(len(labels)), labels.astype(np.intp)]
        return -np.log(np.maximum(own, 1e-300))

    def spread_torch(self, raw: "Tensor", signs: "Tensor") -> "Tensor":
        means = self.means_torch(raw)
        noise = means.sqrt() * signs
        return noise - means * noise.sum(1, keepdim=True)

    def calibrate(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights, scale: np.ndarray | None = None
    ) -> Calibration:
        """One temperature, on how far each class is from its usual level."""
        every = raw.size // MOST_CALIBRATED_ROWS + 1
        raw = raw[::every].astype(np.float64)
        weights = np.ones(len(raw)) if weights is None else weights[::every]
        targets = self.targets(labels[::every])
        masses = weights[:, None] * self.hessian(raw) + 1e-12
        centred = raw - np.sum(self.means(raw) * raw, 1, keepdims=True)
        pivots = np.sum(masses * centred, 0) / np.maximum(masses.sum(0), 1e-12)
        inputs = raw - pivots
        change = 0.0 if scale is None else scale[0] - 1
        for _ in range(12 if scale is None else 0):  # Newton's steps
            means = self.means(raw + change * inputs)
            usual = np.sum(means * inputs, 1)
            grad = weights @ (usual - np.sum(targets * inputs, 1)) + PRECISIONS[0] * change
            curve = weights @ (np.sum(means * inputs**2, 1) - usual**2) + PRECISIONS[0]
            step = np.clip(grad / curve, -0.3, 0.3)
            change = max(change - step, -0.9)
            if abs(step) < 2e-3:
                break
        return Calibration(np.full(self.outputs, 1 + change), -change * pivots)

    def pairs(self, labels: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest class's probability, and whether it was the right one."""
        return self.means(raw).max(1), raw.argmax(1) == labels

    def _sums(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A class that the model lacks is -1. It is never predicted, and has no loss to count."""
        known = labels >= 0
        right = weights @ (raw.argmax(1) == labels)
        loss = weights[known] @ self.loss(labels[known], raw[known])
        return np.r_[weights.sum(), right, loss, self.sums(labels[known], weights[known])[0]]

    def _figures(self, sums: np.ndarray) -> dict[str, Any]:
        total, right, loss = sums[:3]
        counts = sums[3:][sums[3:] > 0]
        return {
            "log_loss": ratio(loss, counts.sum()),
            "accuracy": ratio(right, total),
            "normalised_entropy": ratio(loss, counts @ np.log(counts.sum() / counts)),
        }

    def tally(self) -> Tally:
        return Sums(self._sums, self._figures, 3 + self.outputs)
