"""`LeanRecClassifier` and `LeanRecRegressor`: leanrec as scikit-learn estimators."""

from typing import Any, Self

import numpy as np

import leanrec
from leanrec.errors import extra
from leanrec.io import frames
from leanrec.options import comma_separated

with extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        _check_sample_weight,
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )

_LABEL = "(label)"
_WEIGHT = "(weight)"
_ROLES = ("categorical", "numeric", "list", "ignore")


def _seed(random_state: Any) -> Any:
    """A generator gives each fit a new seed, as scikit-learn asks."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    return random_state


class _Estimator(BaseEstimator):
    """What the two estimators share."""

    def __init__(
        self,
        budget: str | int | None = None,
        *,
        objective: str | None = None,
        embedding: str = "auto",
        model: str = "auto",
        effort: str = "normal",
        dim: int | None = None,
        hidden: Any = None,
        lr: float | None = None,
        l2: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        min_count: int | None = None,
        categorical: Any = None,
        numeric: Any = None,
        ignore: Any = None,
        random_state: int | np.random.RandomState | None = 0,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.budget = budget
        self.objective = objective
        self.embedding = embedding
        self.model = model
        self.effort = effort
        self.dim = dim
        self.hidden = hidden
        self.lr = lr
        self.l2 = l2
        self.epochs = epochs
        self.batch_size = batch_size
        self.min_count = min_count
        self.categorical = categorical
        self.numeric = numeric
        self.ignore = ignore
        self.random_state = random_state
        self.options = options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _columns(self, X: Any, fitting: bool) -> dict[str, Any]:
        """A frame keeps each column's own type, so that no ID passes through a float."""
        if hasattr(X, "columns"):
            _, columns = frames.columns_of(X)
        else:
            least = 2 if fitting else 1
            X = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=least)
            columns = list(X.T)
        validate_data(self, X, reset=fitting, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _train(
        self, X: Any, columns: dict[str, Any], labels: np.ndarray, weights: Any, objective: str
    ) -> None:
        """`labels` has a column for each label."""
        check_consistent_length(X, labels)
        given = self.get_params(deep=False)
        seed = _seed(given.pop("random_state"))
        others = given.pop("options") or {}
        given["objective"] = self.objective or objective
        options = given | {"quiet": True, "seed": seed} | others
        if not hasattr(X, "columns"):
            named = {name for role in _ROLES for name in comma_separated(options.get(role) or ())}
            for name, values in columns.items():
                if name not in named:
                    role = "numeric" if values.dtype.kind == "f" else "categorical"
                    options[role] = [*comma_separated(options[role] or ()), name]
        if weights is not None:
            columns[_WEIGHT] = _check_sample_weight(weights, labels)
            options["weight"] = _WEIGHT
        names = [f"(label {at})" for at in range(labels.shape[1])]
        names = names if len(names) > 1 else [_LABEL]
        rows = columns | dict(zip(names, labels.T, strict=True))
        self.model_ = leanrec.train(rows, ",".join(names), **options)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(self._columns(X, fitting=False))


class LeanRecClassifier(ClassifierMixin, _Estimator):
    """A model of two or more classes from raw columns, within `budget` bytes.

    The parameters are those of `leanrec.train`, and `options` takes any of its others. `X` is a
    data frame, or an array whose columns are called `x0`, `x1` and so on. An array of floats is
    numeric, and any other is categorical. The trained `leanrec.Model` is `model_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on `X` and the labels `y`. Some of the rows are held out for validation."""
        columns = self._columns(X, fitting=True)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        objective = "multiclass" if len(self.classes_) > 2 else "binary"
        self._train(X, columns, labels[:, None], sample_weight, objective)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`: the probability of each of `classes_`."""
        scores = self._scores(X)
        return np.c_[1 - scores, scores] if scores.ndim == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class LeanRecRegressor(RegressorMixin, _Estimator):
    """A model of one number or several, with the parameters of `LeanRecClassifier`.

    `objective` is `regression` by default, or `poisson`, `tweedie`, or `binary` for probabilities.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on `X` and `y`. Where `y` has several columns, NaN is a missing label."""
        columns = self._columns(X, fitting=True)
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        y = check_array(y, ensure_2d=False, dtype=float, ensure_all_finite="allow-nan")
        self._train(X, columns, y.reshape(len(y), -1), sample_weight, "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """`[rows]`, or `[rows, labels]` if there are several."""
        return self._scores(X)
