"""Groups of rows, such as those of one ID, under a yes/no question about their labels.

A group is known by how many `rows` it has, and by the `sums` that answer yes. This is all that
reading a log needs, whatever the objective: `SingleLabel.contrasts` gives the questions.
"""

from typing import Any

import numpy as np

from leanrec.objectives.metrics import Weights, auc


def rarer_rows(rows: float, total: float) -> float:
    """Those with the rarer answer, which limit what can be learned."""
    return min(total, rows - total)


def smoothed_shares(rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Each group's share of yes, which is never 0 or 1."""
    return (sums + 0.5) / (rows + 1)


def entropies(rows: Any, sums: Any) -> np.ndarray:
    """Each group's summed log loss, if its rows are predicted by its own share."""
    classes = np.array([sums, rows - sums])
    return -np.sum(classes * np.log(np.maximum(classes, 1) / np.maximum(rows, 1)), 0)


def concordance(shares: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The AUC, or 0.5 if all the rows have one answer."""
    found = auc(shares, scores, weights)
    return 0.5 if found is None else found
