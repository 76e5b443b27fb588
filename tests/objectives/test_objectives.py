"""What every objective must do. A new one adds itself to `LABELS`, with a way to draw labels."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import metrics

from leanrec import DataError
from leanrec.features.labels import Label
from leanrec.kernels.forward import link
from leanrec.objectives import objective_for
from leanrec.objectives.inference import check_varied

ROWS = 40_001


def tweedie(random, means):
    """A Poisson number of gamma amounts, whose variance is the mean to the power 1.5."""
    return random.gamma(random.poisson(2 * means**0.5), means**0.5 / 2)


LABELS = {
    "binary": (
        {"positive": "1", "negative": "0"},
        lambda random, means: random.random(len(means)) < means,
    ),
    "regression": ({"mean": 30, "spread": 7}, lambda random, means: random.normal(means)),
    "poisson": ({"mean": 2, "spread": 3}, lambda random, means: random.poisson(means)),
    "tweedie": ({"mean": 2, "spread": 3, "power": 1.5}, tweedie),
    "multiclass": (
        {"classes": tuple("abcdefghijklmnopqr")},
        lambda random, means: (means.cumsum(1) > random.random((len(means), 1))).argmax(1),
    ),
}


def drawn(kinds):
    """An objective, some rows' labels, and the raw outputs that they were drawn from."""
    objective = objective_for(tuple(Label(name=k, objective=k, **LABELS[k][0]) for k in kinds))
    random = np.random.default_rng(0)
    raw = objective.shaped(random.normal(-0.5, 1, (ROWS, objective.outputs)).astype(np.float32))
    every = objective.known(objective.joined([np.zeros(ROWS)] * len(kinds)), raw, None)
    columns = [LABELS[one.objective.kind][1](random, one.objective.means(one.raw)) for one in every]
    labels = objective.joined(columns).astype(np.float32)
    if len(kinds) > 1:
        labels[random.random(labels.shape) < 0.2] = np.nan
    return objective, labels, raw


@pytest.fixture(params=[*([kind] for kind in LABELS), list(LABELS)], ids=[*LABELS, "several"])
def case(request):
    return drawn(request.param)


def slopes(objective, labels, raw, step=1e-4):
    """The loss's gradient, by central differences."""
    moves = objective.shaped(step * np.eye(objective.outputs))
    found = [
        objective.loss(labels, raw + move) - objective.loss(labels, raw - move) for move in moves
    ]
    return objective.shaped(np.transpose(found) / (2 * step))


def test_the_kernel_and_torch_gradients_are_those_of_the_loss(case):
    objective, labels, raw = case
    labels, raw = labels[:1001], raw[:1001]
    wanted = slopes(objective, labels, np.float64(raw))
    targets = objective.targets(labels)
    found = objective.grad_torch(torch.from_numpy(targets), torch.from_numpy(raw))
    assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    assert_allclose(objective.predict_torch(torch.from_numpy(raw)), objective.predict(raw), 1e-4)
    weights = np.random.default_rng(1).random(len(raw), np.float32)
    wanted = wanted.reshape(len(raw), -1)
    for given, weighted in ((weights, weights[:, None] * wanted), (weights[:0], wanted)):
        found = raw.reshape(wanted.shape).copy()
        link.loss_grads(objective.links, found, targets.reshape(wanted.shape), given)
        assert_allclose(found, weighted, rtol=1e-4, atol=1e-4)


def test_the_spread_has_the_covariance_of_the_gradients(case):
    objective, labels, raw = case
    targets, raw = torch.from_numpy(objective.targets(labels)), torch.from_numpy(raw)
    signs = torch.from_numpy(np.random.default_rng(2).choice(np.float32([-1, 1]), raw.shape))
    both = objective.spread_torch(raw, signs * ~targets.isnan()), objective.grad_torch(targets, raw)
    found, wanted = (np.cov(one.reshape(ROWS, -1).T) for one in both)
    assert_allclose(found, wanted, rtol=0.08, atol=0.015)


def test_the_baseline_is_the_best_constant(case):
    objective, labels, raw = case
    sums, weights = objective.target_sums(labels, np.ones(ROWS))
    constant = objective.shaped(np.tile(objective.baseline(sums / weights), (ROWS, 1)))
    assert np.abs(slopes(objective, labels, constant).mean(0)).max() < 1e-5
    assert np.isfinite(objective.baseline(0 * sums)).all()
    predictions = objective.predict(raw)
    assert_allclose(objective.predict(objective.raw_of(predictions)), predictions, 1e-6)
    assert objective.loss(labels, raw).min() > -1e-9


def test_calibration_undoes_overconfidence(case):
    objective, labels, raw = case
    scale, shift = objective.calibrate(labels, 1.5 * raw - 0.2, None)
    assert scale == pytest.approx(1 / 1.5, abs=0.03)
    best = objective.mean_loss(labels, raw)
    assert objective.mean_loss(labels, scale * (1.5 * raw - 0.2) + shift) < 1.002 * best
    assert objective.calibrate(labels, raw, None, scale).scale == pytest.approx(scale)


def test_a_weight_counts_as_that_many_rows(case):
    objective, labels, raw = case
    weights = np.arange(ROWS) % 3
    repeated = objective.headline(labels.repeat(weights, 0), raw.repeat(weights, 0))
    assert objective.headline(labels, raw, weights) == pytest.approx(repeated)


def test_labels_are_high_and_low_unless_they_never_vary(case):
    objective, labels, _ = case
    assert set(objective.high(labels)) == {0, 1}
    check_varied(objective, labels, "test", "Mend it.")
    with pytest.raises(DataError, match=r"test rows.* Mend it"):
        check_varied(objective, 0 * labels, "test", "Mend it.")


REFERENCES = {
    "regression": {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    },
    "poisson": {
        "deviance": metrics.mean_poisson_deviance,
        "d2": lambda *both, **how: metrics.d2_tweedie_score(*both, power=1, **how),
    },
    "tweedie": {
        "deviance": lambda *both, **how: metrics.mean_tweedie_deviance(*both, power=1.5, **how),
        "d2": lambda *both, **how: metrics.d2_tweedie_score(*both, power=1.5, **how),
        "rmse": metrics.root_mean_squared_error,
    },
    "multiclass": {
        "log_loss": metrics.log_loss,
        "accuracy": lambda labels, scores, **how: metrics.accuracy_score(
            labels, scores.argmax(1), **how
        ),
    },
    "binary": {"average_precision": metrics.average_precision_score},
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_metrics_agree_with_scikit_learn_however_the_rows_are_batched(kind):
    objective, labels, raw = drawn([kind])
    weights = np.random.default_rng(3).random(ROWS)
    tally = objective.tally()
    for rows in np.array_split(np.arange(ROWS), 3):
        tally.add(labels[rows], raw[rows], weights[rows])
    truth = objective.centre + objective.spread * np.float64(labels)
    for name, reference in REFERENCES[kind].items():
        wanted = reference(truth, objective.predict(raw), sample_weight=weights)
        assert tally.figures()[name] == pytest.approx(wanted, rel=1e-5)


def test_objectives_import_no_torch():
    program = "import sys, leanrec.objectives; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
