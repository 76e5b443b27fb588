import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from leanrec.sklearn import LeanRecClassifier, LeanRecRegressor

QUICK = {"model": "fm", "dim": 4, "l2": 1e-3, "epochs": 4}
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Rows are held out and shuffled at random, so a weight of 2 is not exactly a repeated row."
    ),
}


@parametrize_with_checks(
    [
        kind(embedding="table", model="lr", l2=1e-3, epochs=4)
        for kind in (LeanRecClassifier, LeanRecRegressor)
    ],
    expected_failed_checks=lambda _: EXCEPTIONS,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_frames_in_a_pipeline_a_grid_search_and_joblib(log, tmp_path):
    rows = log.to_pandas()[:3000]
    labels = np.where(rows.pop("label"), "click", "skip")
    pipeline = make_pipeline(FunctionTransformer(), LeanRecClassifier("5KB", **QUICK))
    assert cross_val_score(clone(pipeline), rows, labels, cv=2, scoring="roc_auc").min() > 0.78
    grid = {"leanrecclassifier__l2": [10, 1e-3]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(rows, labels)
    assert search.best_params_ == {"leanrecclassifier__l2": 1e-3}
    joblib.dump(search.best_estimator_, tmp_path / "a")
    loaded = joblib.load(tmp_path / "a")
    assert np.array_equal(loaded.predict_proba(rows), search.predict_proba(rows))
    assert set(loaded.predict(rows)) == {"click", "skip"} and loaded[-1].model_.nbytes <= 5000


def test_long_ids_stay_exact_beside_floats():
    ids = 2**60 + np.arange(900) % 3
    rows = pd.DataFrame({"id": ids, "x": np.arange(900) % 7 / 2})
    fitted = LeanRecClassifier(**QUICK, categorical="id").fit(rows, ids % 3 == 1)
    assert fitted.score(rows, ids % 3 == 1) == pytest.approx(1)


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_seeds_each_fit_anew(log, generator):
    def scores(random):
        fitted = LeanRecClassifier(model="fm", dim=2, l2=1e-3, epochs=1, random_state=random)
        return fitted.fit(rows, log["label"][:1500]).predict_proba(rows).tolist()

    rows, random = log[:1500].select(["user", "item"]).to_pandas(), generator(0)
    assert scores(generator(0)) == scores(random) != scores(random)
