"""A label of two classes, or the probability of one: the logistic link and the log loss."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features.labels import Label
from leanrec.kernels.forward.link import LOGISTIC
from leanrec.objectives import numbers
from leanrec.objectives.metrics import RankedRows, Tally, auc, average_precision, ratio
from leanrec.objectives.single import SingleLabel, listing
from leanrec.options import DataOptions

if TYPE_CHECKING:
    from torch import Tensor

_POSITIVE = ("1", "true", "yes", "t", "y")
_NEGATIVE = ("0", "-1", "false", "no", "f", "n")
_EVENT = Label(name="event", positive="1", negative="0")


def _spelling(cells: pa.Array) -> pa.Array:
    """One spelling for ` Yes` and `yes`, and for `+1`, `1.0` and `1`."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(reading.text(cells)))
    return pc.replace_substring_regex(words, r"^\+?(-?\d+)([.,]0*)?$", r"\1")


def is_yes_or_no(cells: pa.Array) -> bool:
    """Whether the distinct cells are 0 and 1, true and false or the like, in any spellings."""
    values = set(_spelling(cells[:1000]).to_pylist())
    if not values <= {*_POSITIVE, *_NEGATIVE} or {"-1", "0"} <= values:
        return False
    return len({value in _POSITIVE for value in values}) == 2


def has_two_classes(cells: pa.Array) -> bool:
    """Whether the distinct cells have at most two, however they are spelled."""
    return len(_spelling(cells[:1000]).unique()) <= 2 or is_yes_or_no(cells)


class Binary(SingleLabel):
    """A raw output is a logit, and a prediction is the probability of the positive class."""

    kind = "binary"
    link = LOGISTIC
    loss_name = "log loss"
    kept_metrics = "auc", "log_loss"

    def __init__(self, label: Label = _EVENT) -> None:
        super().__init__(label)

    @classmethod
    def _soft(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        label, values = numbers.described(name, cls.kind, cells, counts, options)
        if not ((values >= 0) & (values <= 1)).all():
            raise DataError(
                f"it runs from {values.min():g} to {values.max():g}, and a binary label has two "
                "classes, or probabilities from 0 to 1. Check --label and --objective"
            )
        return cls(label)

    @classmethod
    def infer(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        positive = options.positive
        if positive is None and reading.number_share(cells) == 1 and not has_two_classes(cells):
            return cls._soft(name, cells, counts, options)
        values = sorted(set(_spelling(cells).to_pylist()))
        chosen = _spelling(pa.array([positive or ""]))[0].as_py()
        among_several = len(options.labels) > 1 and chosen not in values
        if (positive is None or among_several) and is_yes_or_no(cells):
            return cls(Label(name=name, positive="1", negative="0"))
        if len(values) < 2:
            found = f"only one class, {listing(values)}" if values else "no values"
            raise DataError(f"it has {found}, and a label needs two. Check --label and the data")
        if len(values) > 2:
            raise DataError(
                f"it has {len(values):,} classes ({listing(values)}), and a binary label must have "
                "two. Check --label, or give --objective multiclass"
            )
        if positive is None and all(value.startswith(("0.", "0,")) for value in values):
            return cls._soft(name, cells, counts, options)
        if chosen not in values:
            raise DataError(f"its classes are {listing(values)}. Name one with --positive")
        (other,) = set(values) - {chosen}
        return cls(Label(name=name, positive=chosen, negative=other))

    def read(self, cells: pa.Array) -> np.ndarray:
        """1 for a positive and 0 for a negative."""
        label = self.label
        if label.positive is None or label.negative is None:
            return numbers.read(cells, label, 0, 1).astype(np.float32)
        distinct = reading.text(cells).dictionary_encode()
        meanings: dict[str, float] = dict.fromkeys(reading.NOT_A_NUMBER, np.nan)
        for spellings, opposites in ((_POSITIVE, _NEGATIVE), (_NEGATIVE, _POSITIVE)):
            if label.positive in spellings and label.negative in opposites:
                meanings |= dict.fromkeys(spellings, 1) | dict.fromkeys(opposites, 0)
        meanings |= {label.positive: 1, label.negative: 0}
        words = _spelling(distinct.dictionary).to_pylist()
        if unknown := [word for word in words if word not in meanings]:
            raise DataError(
                f"{unknown[0][:40]!r} is neither of the label's classes, "
                f"{label.negative!r} and {label.positive!r}"
            )
        return np.array([meanings[word] for word in words], np.float32)[distinct.indices.to_numpy()]

    def is_high(self, labels: np.ndarray) -> np.ndarray:
        return labels > (0.5 if self.label.mean is None else self.label.mean)

    def means_torch(self, raw: "Tensor") -> "Tensor":
        return raw.sigmoid()

    def raw_of(self, predictions: np.ndarray, margin: float = 1e-12) -> np.ndarray:
        means = predictions.clip(margin, 1 - margin)
        return np.log(means / (1 - means))

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        logits = raw.astype(np.float64)
        return np.logaddexp(0, logits) - labels * logits

    def variance(self, means: Any) -> Any:
        return means * (1 - means)

    def _figures(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        """`calibration` is predicted over actual positives."""
        total = weights.sum()
        rate = ratio(weights @ labels, total) or 0
        loss = weights @ self.loss(labels, raw)
        entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate) if 0 < rate < 1 else 0
        return {
            "auc": auc(labels, raw, weights),
            "average_precision": average_precision(labels, raw, weights),
            "log_loss": ratio(loss, total),
            "normalised_entropy": ratio(loss, total * entropy),
            "calibration": ratio(weights @ self.predict(raw), total * rate),
        }

    def tally(self) -> Tally:
        return RankedRows(self._figures)
