"""A label of two classes, read as 0 and 1: the logistic link and the log loss."""

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import counters
from leanrec.features.labels import Label
from leanrec.kernels.forward.link import LOGISTIC
from leanrec.objectives.metrics import Weights, auc, group_aucs
from leanrec.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

_POSITIVE = ("1", "true", "yes", "t", "y")
_NEGATIVE = ("0", "-1", "false", "no", "f", "n")


def _spelling(cells: pa.Array) -> pa.Array:
    """One spelling for ` Yes` and `yes`, and for `+1`, `1.0` and `1`."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(reading.text(cells)))
    return pc.replace_substring_regex(words, r"^\+?(-?\d+)([.,]0*)?$", r"\1")


def _listing(values: list[str]) -> str:
    more = ", ..." if len(values) > 6 else ""
    return ", ".join(repr(value[:40]) for value in values[:6]) + more


class Binary(Objective):
    """A raw output is a logit, and a prediction is the probability of the positive class."""

    kind = "binary"
    link = LOGISTIC
    loss_name = "log loss"
    stratum_count = 2
    concordances = staticmethod(group_aucs)

    @classmethod
    def infer(cls, name: str, cells: pa.Array, positive: str | None) -> Self:
        """The objective of the label whose distinct values are `cells`."""
        values = sorted(set(_spelling(cells).to_pylist()))
        if positive is None and values and set(values) <= {*_POSITIVE, *_NEGATIVE}:
            classes = {"1" if value in _POSITIVE else "0" for value in values}
            if len(classes) == 2 and not {"-1", "0"} <= set(values):
                return cls(Label(name=name))
        if len(values) < 2:
            found = f"only one class, {_listing(values)}" if values else "no values"
            raise DataError(f"it has {found}, and a label needs two. Check --label and the data")
        if len(values) > 2:
            raise DataError(
                f"it has {len(values):,} classes ({_listing(values)}), and a label must have two. "
                "Check --label, or map the values to 0 and 1"
            )
        chosen = _spelling(pa.array([positive or ""]))[0].as_py()
        if chosen not in values:
            raise DataError(f"its classes are {_listing(values)}. Name one with --positive")
        (other,) = set(values) - {chosen}
        return cls(Label(name=name, positive=chosen, negative=other))

    def read(self, cells: pa.Array) -> np.ndarray:
        """float32: 1 for a positive and 0 for a negative."""
        label = self.label
        assert label
        distinct = reading.text(cells).dictionary_encode()
        meanings: dict[str, int] = {}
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

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.int64)

    def check_varied(self, rows: float, total: float, which: str, mend: str) -> None:
        if not 0 < total < rows:
            raise DataError(f"The {which} rows do not hold both of the label's classes. {mend}")

    def predict_torch(self, raw: "Tensor") -> "Tensor":
        return raw.sigmoid()

    def raw_of(self, means: Any) -> Any:
        return np.log(means / (1 - means))

    def baseline(self, mean: float) -> float:
        return float(self.raw_of(min(max(mean, 1e-6), 1 - 1e-6)))

    def sampling_shift(self, negative_rate: float) -> float:
        return math.log(negative_rate)

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        logits = raw.astype(np.float64)
        return np.logaddexp(0, logits) - labels * logits

    def variance(self, means: Any) -> Any:
        return means * (1 - means)

    def metrics(
        self, labels: np.ndarray, raw: np.ndarray, weights: Weights = None
    ) -> dict[str, float | None]:
        """Rows, AUC, log loss, that over the base rate's, and predicted over actual positives."""
        rate = float(np.average(labels.astype(np.float64), weights=weights))
        loss = self.mean_loss(labels, raw, weights)
        entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate) if 0 < rate < 1 else None
        predicted = float(np.average(self.predict(raw), weights=weights))
        return {
            "rows": len(labels),
            "auc": auc(labels, raw, weights),
            "log_loss": loss,
            "normalised_entropy": float(loss / entropy) if entropy else None,
            "calibration": predicted / rate if rate else None,
        }

    def telling_rows(self, rows: float, total: float) -> float:
        """Those of the rarer class."""
        return min(total, rows - total)

    def smoothed_means(self, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return (sums + 0.5) / (rows + 1)

    def group_losses(self, rows: Any, sums: Any) -> np.ndarray:
        classes = np.array([sums, rows - sums])
        return -np.sum(classes * np.log(np.maximum(classes, 1) / np.maximum(rows, 1)), 0)

    def levels(self, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return counters.levels(rows, sums)
