"""Labels that are numbers: least squares, and Poisson's and Tweedie's losses for those from 0 up.

The network learns a number in units of its `spread`, chosen so that the label's variance is the one
that the loss expects. Then no scale of the label needs another learning rate or penalty.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features.labels import Label
from leanrec.kernels.forward.link import IDENTITY, LOG, MOST_LOG
from leanrec.objectives.metrics import Sums, Tally, ratio
from leanrec.objectives.single import SingleLabel
from leanrec.options import DataOptions

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST = 1e30
_POWER = 1.5
_TRUTHS = pa.array(["true", "false"], pa.large_string())


def read(cells: pa.Array, label: Label, least: float, most: float = _LARGEST) -> np.ndarray:
    """The cells as float64, with NaN for a missing one."""
    if not reading.is_number(cells) and not pa.types.is_boolean(cells.type):
        words = reading.present(cells)
        strays = pc.and_not(pc.invert(reading.number_mask(words)), pc.is_in(words, _TRUTHS))
        if stray := reading.first(reading.text(cells), strays):
            raise DataError(f"{stray!r} is not a number. Mend it, or check --objective")
    values = reading.numbers(cells, label.decimal)
    if len(outside := values[(values < least) | (values > most)]):
        allowed = f"from {least:g} to {most:g}" if most < _LARGEST else "0 or more"
        allowed = allowed if abs(outside[0]) <= _LARGEST else "finite"
        raise DataError(f"it holds {outside[0]:g}, and a {label.objective} label must be {allowed}")
    return values


def _rounded(value: float, unit: float) -> float:
    """The shortest decimal within a thousandth of a `unit`, to keep the file small."""
    return round(value, 3 - int(np.floor(np.log10(unit))))


def described(
    name: str, kind: str, cells: pa.Array, counts: np.ndarray, options: DataOptions
) -> tuple[Label, np.ndarray]:
    """A label with the mean and the standard deviation of the distinct cells, and their values."""
    decimal = options.decimal or reading.settle_decimal(cells)
    label = Label(name=name, decimal=decimal).model_copy(update={"objective": kind})
    values = read(cells, label, 0 if kind in ("poisson", "tweedie") else -_LARGEST)
    if len(np.unique(values[counts > 0])) < 2:
        raise DataError("it does not vary in the training rows. Check --label and the data")
    mean = float(np.average(values, weights=counts))
    deviation = float(np.average((values - mean) ** 2, weights=counts) ** 0.5)
    found = {"mean": _rounded(mean, min(deviation, abs(mean) or deviation))}
    if kind != "binary":
        found["spread"] = _rounded(deviation, deviation)
    return label.model_copy(update=found), values


class _Number(SingleLabel):
    least: ClassVar[float]

    def read(self, cells: pa.Array) -> np.ndarray:
        values = (read(cells, self.label, self.least) - self.centre) / self.spread
        return values.clip(-1e18, 1e18).astype(np.float32)

    def is_high(self, labels: np.ndarray) -> np.ndarray:
        return labels > ((self.label.mean or 0) - self.centre) / self.spread

    def contrasts(self, labels: np.ndarray) -> np.ndarray:
        return np.vstack([self.is_high(labels), labels > np.quantile(labels, [[0.15], [0.9]])])

    def _saturated(self, labels: Any) -> Any:
        """The part of the loss that is not linear in the label."""
        raise NotImplementedError

    def _sums(self, labels: np.ndarray, raw: np.ndarray, weights: np.ndarray) -> np.ndarray:
        means = self.means(raw)
        errors = np.abs(means - labels)
        terms = [labels, self._saturated(labels), self.loss(labels, raw), means, errors, errors**2]
        return np.array([weights.sum(), *(weights @ term for term in terms)])

    def _figures(self, sums: np.ndarray) -> dict[str, Any]:
        """`explained` is the share of the loss of the best constant that the model saves."""
        means = sums[1:] / sums[0] if sums[0] else np.full(6, np.nan)
        label, saturated, loss, mean, error, squared = means
        constant = saturated - self._saturated(label)
        return {
            "rmse": ratio(squared**0.5, 1 / self.spread),
            "mae": ratio(error, 1 / self.spread),
            "explained": ratio(constant - loss, constant if constant > 1e-12 else 0),
            "deviance": ratio(2 * loss, self.spread ** (self.power - 2)),
            "calibration": ratio(mean, label),
        }

    def tally(self) -> Tally:
        return Sums(self._sums, self._figures, 7)


class Regression(_Number):
    """A raw output is the prediction, in standard deviations from the mean label."""

    kind = "regression"
    link = IDENTITY
    loss_name = "scaled squared error"
    kept_metrics = "rmse", "mae"
    least = -_LARGEST

    def __init__(self, label: Label) -> None:
        self.centre = label.mean or 0
        self.spread = label.spread or 1
        super().__init__(label)

    @classmethod
    def infer(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        return cls(described(name, cls.kind, cells, counts, options)[0])

    def means_torch(self, raw: "Tensor") -> "Tensor":
        return raw

    def raw_of(self, predictions: np.ndarray, margin: float = 0) -> np.ndarray:
        return (predictions - self.centre) / self.spread

    def natural(self, raw: np.ndarray, whole: bool) -> np.ndarray:
        return self.centre * whole + self.spread * raw

    def variance(self, means: Any) -> Any:
        return 0 * means + 1

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return (raw.astype(np.float64) - labels) ** 2 / 2

    def _saturated(self, labels: Any) -> Any:
        return labels**2 / 2

    def _figures(self, sums: np.ndarray) -> dict[str, Any]:
        found = super()._figures(sums)
        return {"rmse": found["rmse"], "mae": found["mae"], "r2": found["explained"]}


class Tweedie(_Number):
    """A raw output is the log of the mean. The loss is half of the deviance.

    It suits an amount that is often 0, as spending and watch time are.
    """

    kind = "tweedie"
    link = LOG
    loss_name = "scaled deviance"
    kept_metrics = "deviance", "rmse"
    least = 0

    def __init__(self, label: Label) -> None:
        self.power = label.power or 1
        self.spread = label.spread or 1
        super().__init__(label)

    @classmethod
    def infer(cls, name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions) -> Self:
        label, _ = described(name, cls.kind, cells, counts, options)
        assert label.mean and label.spread
        power = (options.tweedie_power or _POWER) if cls.kind == "tweedie" else None
        dispersion = (label.spread / label.mean) ** (2 / (2 - (power or 1)))
        spread = label.mean * float(np.clip(dispersion, 1e-4, 1e6))
        return cls(label.model_copy(update={"power": power, "spread": _rounded(spread, spread)}))

    def means_torch(self, raw: "Tensor") -> "Tensor":
        return raw.clamp(-60, MOST_LOG).exp()

    def raw_of(self, predictions: np.ndarray, margin: float = 0) -> np.ndarray:
        return np.log(np.maximum(predictions / self.spread, 1e-26))

    def natural(self, raw: np.ndarray, whole: bool) -> np.ndarray:
        return raw + np.log(self.spread) * whole

    def variance(self, means: Any) -> Any:
        return means**self.power

    def slope(self, means: Any) -> Any:
        return (means + 1e-26) ** (1 - self.power)

    def _saturated(self, labels: Any) -> Any:
        return labels ** (2 - self.power) / ((1 - self.power) * (2 - self.power))

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        logs = raw.astype(np.float64).clip(-60, MOST_LOG)
        rising, falling = (
            np.exp(times * logs) / times for times in (2 - self.power, 1 - self.power)
        )
        return rising - labels * falling + self._saturated(labels.astype(np.float64))

    def _figures(self, sums: np.ndarray) -> dict[str, Any]:
        found = super()._figures(sums)
        found["d2"] = found["explained"]
        return {name: found[name] for name in ("deviance", "d2", "rmse", "mae", "calibration")}


class Poisson(Tweedie):
    """The same at a power of 1, for counts."""

    kind = "poisson"

    def _saturated(self, labels: Any) -> Any:
        return labels * (np.log(np.maximum(labels, 1e-30)) - 1)

    def loss(self, labels: np.ndarray, raw: np.ndarray) -> np.ndarray:
        logs = raw.astype(np.float64).clip(-60, MOST_LOG)
        return np.exp(logs) - labels * logs + self._saturated(labels.astype(np.float64))
