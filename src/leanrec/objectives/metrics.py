"""How good scores are. Each function takes 0/1 labels, logits and optional row weights."""

import numpy as np

_Weights = np.ndarray | None


def probabilities(logits: np.ndarray) -> np.ndarray:
    """The logistic function, in float64."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def losses(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Each row's log loss."""
    wide = logits.astype(np.float64)
    return np.logaddexp(0, wide) - labels * wide


def log_loss(labels: np.ndarray, logits: np.ndarray, weights: _Weights = None) -> float:
    """The mean log loss, in nats."""
    return float(np.average(losses(labels, logits), weights=weights))


def group_aucs(
    labels: np.ndarray, logits: np.ndarray, weights: _Weights, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The AUC and the weight of each group that holds both classes. A tie counts as half."""
    order = np.lexsort((logits, groups))
    labels = labels[order]
    logits = logits[order]
    groups = groups[order]
    weights = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
    opens = np.r_[True, groups[1:] != groups[:-1]]
    ties = np.flatnonzero(opens | np.r_[True, logits[1:] != logits[:-1]])
    good, bad = (np.add.reduceat(weights * share, ties) for share in (labels, 1 - labels))
    firsts = np.flatnonzero(opens[ties])
    goods = np.add.reduceat(good, firsts)
    bads = np.add.reduceat(bad, firsts)
    wins = np.add.reduceat(good * (np.cumsum(bad) - bad / 2), firsts)
    wins -= goods * (np.cumsum(bads) - bads)
    both = (goods > 0) & (bads > 0)
    return wins[both] / (goods * bads)[both], (goods + bads)[both]


def auc(labels: np.ndarray, logits: np.ndarray, weights: _Weights = None) -> float | None:
    """The area under the ROC curve. None if there is only one class."""
    values = group_aucs(labels, logits, weights, np.zeros(len(labels), np.int8))[0]
    return float(values[0]) if len(values) else None


def summary(
    labels: np.ndarray, logits: np.ndarray, weights: _Weights = None
) -> dict[str, float | None]:
    """Rows, AUC, log loss, that loss over the base rate's, and predicted over actual positives."""
    rate = float(np.average(labels.astype(np.float64), weights=weights))
    loss = log_loss(labels, logits, weights)
    entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate) if 0 < rate < 1 else None
    predicted = float(np.average(probabilities(logits), weights=weights))
    return {
        "rows": len(labels),
        "auc": auc(labels, logits, weights),
        "log_loss": loss,
        "normalised_entropy": float(loss / entropy) if entropy else None,
        "calibration": predicted / rate if rate else None,
    }
