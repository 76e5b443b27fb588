"""What every objective must do. A new one adds itself to `CASES`, with a way to draw its labels."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from leanrec import DataError
from leanrec.features.counters import LEVELS
from leanrec.kernels.forward import link
from leanrec.objectives import Binary

CASES = {"binary": (Binary(), lambda random, means: random.random(len(means)) < means)}


@pytest.fixture(params=CASES)
def case(request):
    """An objective, some rows' labels, and the raw outputs that they were drawn from."""
    objective, draw = CASES[request.param]
    random = np.random.default_rng(0)
    raw = random.normal(-1, 1.5, 150_001).astype(np.float32)
    return objective, draw(random, objective.predict(raw)).astype(np.float32), raw


def test_gradient_and_curvature_are_those_of_the_loss(case):
    objective, labels, raw = case
    step = 1e-3
    below, at, above = (objective.loss(labels, np.float64(raw) + n * step) for n in (-1, 0, 1))
    assert_allclose(objective.grad(labels, raw), (above - below) / (2 * step), atol=1e-6)
    assert_allclose(objective.hessian(raw), (above - 2 * at + below) / step**2, atol=1e-6)


def test_the_kernel_and_torch_forms_agree(case):
    objective, labels, raw = case
    raw[:2] = -60, 60
    weights = np.random.default_rng(1).random(len(raw), np.float32)
    tensor = torch.from_numpy(raw)
    grad = objective.grad(labels, raw)
    assert_allclose(objective.predict_torch(tensor), objective.predict(raw), atol=1e-6)
    assert_allclose(objective.hessian_torch(tensor), objective.hessian(raw), atol=1e-6)
    assert_allclose(objective.grad_torch(torch.from_numpy(labels), tensor), grad, atol=1e-6)
    for given, wanted in ((weights, weights * grad), (weights[:0], grad)):
        link.loss_grads(objective.link, found := raw.copy(), labels, given)
        assert_allclose(found, wanted, atol=1e-5)


def test_the_identity_link_gives_the_gradient_of_the_squared_error():
    raw = np.float32([-2, 0.5, 3])
    assert link.predict(link.IDENTITY, raw).tolist() == [-2, 0.5, 3]
    link.loss_grads(link.IDENTITY, raw, np.float32([1, 1, 1]), raw[:0])
    assert raw.tolist() == [-3, -0.5, 2]


def test_the_baseline_is_the_best_constant(case):
    objective, labels, raw = case
    constant = np.full(len(labels), objective.baseline(float(labels.mean())))
    assert objective.grad(labels, constant).mean() == pytest.approx(0, abs=1e-6)
    assert np.isfinite([objective.baseline(labels.min().item()), objective.baseline(1)]).all()
    assert_allclose(objective.raw_of(objective.predict(raw)), raw, atol=1e-6)
    summed = objective.group_losses(len(labels), labels.sum(dtype=float))
    assert summed == pytest.approx(objective.loss(labels, constant).sum())


def test_calibration_undoes_overconfidence(case):
    objective, labels, raw = case
    assert objective.calibrate(labels, 2 * raw - 0.4, None) == pytest.approx((0.5, 0.2), abs=0.03)
    kept = objective.calibrate(labels, 2 * raw - 0.4, None, scale=0.5)
    assert kept.scale == 0.5 and kept.shift == pytest.approx(0.2, abs=0.03)


def test_a_weight_counts_as_that_many_rows(case):
    objective, labels, raw = case
    weights = np.arange(len(labels)) % 3
    repeated = objective.metrics(labels.repeat(weights), raw.repeat(weights))
    assert objective.metrics(labels, raw, weights) == pytest.approx(repeated | {"rows": len(raw)})


def test_concordance_runs_from_reversed_to_perfect(case):
    objective, labels, raw = case
    found = [objective.concordance(labels, scores) for scores in (-labels, 0 * raw, labels)]
    assert found == pytest.approx([0, 0.5, 1])
    assert objective.concordance(0 * labels, raw) == 0.5


def test_strata_and_levels_are_in_range(case):
    objective, labels, _ = case
    assert set(objective.strata(labels)) == set(range(objective.stratum_count))
    rows = np.arange(200.0)
    sums = np.r_[0, labels[:199].cumsum()]
    levels = objective.levels(rows, sums)
    assert levels[0] == 0 < levels[1:].min() <= levels.max() < LEVELS
    assert np.isfinite(objective.raw_of(objective.smoothed_means(rows, sums))).all()


def test_labels_that_never_vary_are_refused(case):
    objective, labels, _ = case
    objective.check_varied(len(labels), labels.sum(), "test", "Mend it.")
    with pytest.raises(DataError, match=r"test rows .* Mend it"):
        objective.check_varied(len(labels), 0, "test", "Mend it.")


def test_objectives_import_no_torch():
    program = "import sys, leanrec.objectives; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
