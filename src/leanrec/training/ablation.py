"""What each field is worth to a network, from two backward passes and no further fit.

Putting a field's mean vector in place of its own moves the raw outputs by about their derivative
times the difference. The loss then moves by its gradient and its curvature along that step.
"""

from dataclasses import replace

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.features.examples import Batch, Examples
from leanrec.host import paging
from leanrec.objectives import Objective

_MOST_ROWS = 50_000
_BATCH_IDS = 100_000


def _of_batch(network: Network, objective: Objective, batch: Batch, raw: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        fields = network.fields(batch)
    count, size = fields.index.shape
    device = fields.matrix.device
    rows = fields.matrix[fields.index.long()].requires_grad_()
    apart = replace(
        fields,
        matrix=rows.flatten(0, 1),
        index=torch.arange(count * size, dtype=torch.int32, device=device).view(count, size),
        vocabs=np.arange(count),
        starts=np.arange(count + 1) * size,
    )
    outputs = network.head(apart)
    calibrated = torch.from_numpy(raw).to(outputs)
    targets = torch.from_numpy(objective.targets(batch.labels)).to(outputs)
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], raw.shape)).to(outputs)
    steps = (rows.mean(1, keepdim=True) - rows).detach()
    slope, spread = (
        (torch.autograd.grad(outputs, rows, push, retain_graph=True)[0] * steps).sum(2)
        for push in (
            objective.grad_torch(targets, calibrated),
            objective.spread_torch(calibrated, signs * ~targets.isnan()),
        )
    )
    rises = (slope + spread.square() / 2).cpu().numpy()
    return rises if batch.weights is None else rises * batch.weights


def ablations(
    network: Network, objective: Objective, valid: Examples, raw: np.ndarray
) -> np.ndarray:
    """`[fields, rows]`, for the validation rows, whose outputs are `raw`, or an even sample."""
    raw = objective.calibrated(valid.labels, raw, valid.weights)
    picks = np.arange(0, len(valid), len(valid) // _MOST_ROWS + 1)
    parts = np.array_split(picks, len(picks) * len(valid.layout.vocabs) // _BATCH_IDS + 1)
    training = network.training
    network.eval()
    found = [_of_batch(network, objective, valid.batch(own), raw[own]) for own in parts if len(own)]
    network.train(training)
    paging.release()
    return np.hstack(found)
