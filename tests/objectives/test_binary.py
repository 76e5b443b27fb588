import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from leanrec.objectives import Binary, metrics


@given(st.integers(0, 10**6))
def test_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels, logits = random.integers(2, size=200), random.normal(size=200).round(1)
    weights, groups = random.random(200), random.integers(30, size=200)
    found = Binary().metrics(labels, logits, weights)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, logits, sample_weight=weights))
    assert found["log_loss"] == pytest.approx(
        log_loss(labels, 1 / (1 + np.exp(-logits)), sample_weight=weights)
    )
    mixed = [groups == group for group in range(30) if len(set(labels[groups == group])) == 2]
    wanted = np.average(
        [roc_auc_score(labels[m], logits[m]) for m in mixed], weights=np.sum(mixed, 1)
    )
    aucs, sizes = metrics.group_aucs(labels, logits, None, groups)
    assert np.average(aucs, weights=sizes) == pytest.approx(wanted)
