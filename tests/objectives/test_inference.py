import numpy as np
import pyarrow as pa
import pytest

from leanrec import DataError
from leanrec.objectives.inference import infer_objective
from leanrec.options import DataOptions


def inferred(values, **options):
    """The objective of a column, and what it reads each value as, in the label's own units."""
    cells = pa.array(values).cast(pa.large_string())
    found = infer_objective(
        "y", cells, np.ones(len(cells)), DataOptions.parse(label="y", **options)
    )
    return found, found.centre + found.spread * found.read(cells)


@pytest.mark.parametrize("pair", [(0, 1), (-1, 1), (False, True), ("No", " yes"), ("0.0", "1.0")])
def test_labels_that_need_no_option(pair):
    assert inferred(pair)[1].tolist() == [0, 1]


def test_other_labels_need_their_positive_class():
    with pytest.raises(DataError, match="--positive"):
        inferred(["click", "skip"])
    assert inferred(["click", "skip"], positive="Skip")[1].tolist() == [0, 1]
    assert inferred([0, 1], positive="0")[1].tolist() == [1, 0]
    assert inferred(["none", "some"], positive="some")[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("values", "options", "kind", "read"),
    [
        (["0.5", "2", "3", "NA"], {}, "regression", [0.5, 2, 3, np.nan]),
        (["0,5", "2,25", "-1"], {}, "regression", [0.5, 2.25, -1]),
        (["$1,200.50", "$3", "$7"], {}, "regression", [1200.5, 3, 7]),
        ([1, 2, 5], {"objective": "regression"}, "regression", [1, 2, 5]),
        ([0, 2, 5], {"objective": "Poisson"}, "poisson", [0, 2, 5]),
        ([0, 0.25, 1], {"objective": "y=binary"}, "binary", [0, 0.25, 1]),
        ([0, 1e-9, 3e-9], {"objective": {"y": "tweedie"}}, "tweedie", [0, 1e-9, 3e-9]),
        (["yes", "NO", "no", "", "null"], {}, "binary", [1, 0, 0, np.nan, np.nan]),
        (["dog", "Cat", " cat", "none"], {}, "multiclass", [1, 0, 0, 2]),
        (["A", "a", "b", "c"], {}, "multiclass", [0, 1, 2, 3]),
        (["10", "2", "2.0", "1"], {"objective": "multiclass"}, "multiclass", [2, 1, 1, 0]),
    ],
)
def test_each_kind_of_label(values, options, kind, read):
    objective, found = inferred(values, **options)
    assert objective.kind == kind
    np.testing.assert_allclose(found, read, rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "objective", "message"),
    [
        ([1, 2, 3], None, "--objective y=multiclass, regression"),
        (["1.0", "2.0", "3.0"], None, "--objective"),
        (["1.5", "2.5", "3", "oops"], None, "'oops'"),
        (["a", "b", "c"], "regression", "'a' is not a number"),
        ([-1, 2, 3], "poisson", "-1.* 0 or more"),
        ([0, 0.5, 3], "binary", "probabilities"),
        ([0.5, 1, np.inf], "regression", "finite"),
        ([f"c{n}" for n in range(1001)], None, "1,000 classes"),
    ],
)
def test_labels_that_are_refused(values, objective, message):
    with pytest.raises(DataError, match=message):
        inferred(values, objective=objective)


def test_a_class_of_one_row_is_warned_of(caplog):
    cells = pa.array(["red", "blue", "green", "gren"], pa.large_string())
    infer_objective("y", cells, np.array([9, 9, 9, 1]), DataOptions(label="y"))
    assert "only one row has 'gren'." in caplog.text
