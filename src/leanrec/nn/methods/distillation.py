"""Distillation: training a network that reads keys to give the vectors of a trained table.

Labels say very little about one ID in one step, and a network that must memorise every ID learns
slowly from them. A table's vectors say everything at once.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.nn.allocation import Table
from leanrec.nn.embedder import Embedder
from leanrec.nn.method import TrainerHooks
from leanrec.ops.muon import Muon

_BATCH = 12_000  # IDs per step
_UNSEEN_KEYS = 128  # random keys per vocabulary, which learn its unseen row
_EVENNESS = 0.7  # below 1, rare IDs count for more than their share of the training rows
_NEW_SHARE = 0.2  # of the weight, for new keys that come with side features
_MATRIX_RATE = 0.05
_RATE = 0.01
_WARM_UP = 20
_MOMENTUM = 0.9


def _targets(table: Table, new_share: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows to learn, the unseen one first and many times, with their keys and weights."""
    rows = np.r_[np.zeros(_UNSEEN_KEYS - 1, np.int64), np.arange(len(table.values))]
    weights = (table.weights[rows] / np.where(rows == 0, _UNSEEN_KEYS, 1)) ** _EVENNESS
    weights[:_UNSEEN_KEYS] += new_share * weights.sum() / _UNSEEN_KEYS
    return rows, np.r_[0, table.keys][rows], weights * table.weights.sum() / weights.sum()


def distil(
    student: Embedder,
    matrices: list[nn.Parameter],
    tables: list[Table],
    side: Tensor | None,
    steps: int,
    hooks: TrainerHooks,
) -> None:
    """Minimise the loss that the student's errors would add. `side` is added to the tables' rows.

    The hidden `matrices` are trained by Muon, and the rest by Adam.
    """
    device = matrices[0].device
    firsts = np.cumsum([0, *(len(table.values) for table in tables)])
    described = [side is not None and bool(side[a:b].any()) for a, b in pairwise(firsts)]
    parts = [_targets(t, _NEW_SHARE * has) for t, has in zip(tables, described, strict=True)]
    rows, keys, weights = (np.concatenate(part) for part in zip(*parts, strict=True))
    starts = np.cumsum([0, *(len(own) for own, _, _ in parts)])
    unseen = rows == 0
    lows = np.repeat(firsts[:-1], np.diff(starts))
    spans = np.repeat(np.diff(firsts), np.diff(starts))
    rows = rows + lows
    probs = np.ones(len(rows))
    if len(rows) > _BATCH:
        probs = np.minimum(weights * _BATCH / weights.sum(), 1)
    stakes = torch.tensor(weights / probs / weights.sum(), dtype=torch.float32, device=device)
    targets = torch.from_numpy(np.concatenate([table.values for table in tables])).to(device)
    metrics = [torch.from_numpy(table.metric).to(device) for table in tables]
    if side is not None:
        side = side.to(device)

    others = [w for w in student.parameters() if not any(w is matrix for matrix in matrices)]
    adam = torch.optim.Adam(others, betas=(_MOMENTUM, 0.99), eps=1e-12, fused=True)
    muon = Muon(matrices, _MATRIX_RATE)
    for step in hooks.counted("Imitating the table", steps):
        keys[unseen] = torch.randint(2**62, (int(unseen.sum()),)).numpy()
        picks = np.flatnonzero(torch.rand(len(rows)).numpy() < probs)
        asked, places, at = (
            torch.from_numpy(part).to(device) for part in (keys[picks], rows[picks], picks)
        )
        bounds = np.asarray(np.searchsorted(picks, starts))
        wanted = targets[places]
        features = None
        if side is not None:  # a new key comes with the features of any of its vocabulary's IDs
            anyone = lows + (torch.rand(len(rows)).numpy() * spans).astype(np.int64)
            features = side[torch.from_numpy(np.where(unseen, anyone, rows)[picks]).to(device)]
            wanted = wanted + features
        vectors = student(asked, bounds, None, features)
        errors = (vectors.detach() - wanted).split(np.diff(bounds).tolist())
        grads = torch.cat([error @ metric for error, metric in zip(errors, metrics, strict=True)])
        vectors.backward(grads * stakes[at, None])
        lr_scale = min((step + 1) / _WARM_UP, 1, 2 * (1 - step / steps))
        adam.param_groups[0]["lr"] = lr_scale * _RATE
        adam.step()
        muon.step(lr_scale)
        student.zero_grad()
