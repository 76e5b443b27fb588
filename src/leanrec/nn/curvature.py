"""How much each row of a trained table matters to the loss, and in which directions."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leanrec.nn.allocation import Table
from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Coach, Site

_LEANING = 8  # occurrences' worth of trust in what a row's count suggests


def table(
    values: np.ndarray,
    measured: np.ndarray,
    counts: np.ndarray,
    share: float | np.ndarray,
    products: np.ndarray,
    keys: np.ndarray,
    lossy: bool,
) -> Table:
    """Rows with their curvature, from slopes taken on a `share` of their `counts`.

    `measured` sums each row's mean squared slopes, and `products` all the slopes' outer products.
    """
    seen, width = np.maximum(counts, 1), values.shape[1]
    # A rare row's few slopes say little.
    usual = measured.sum() / np.sum(share * seen)
    weights = (measured + _LEANING * usual) * seen / (share * seen + _LEANING) + 1e-12
    metric = products + np.eye(width) * (1e-3 * products.trace() / width + 1e-30)
    metric *= width / metric.trace()
    return Table(values, weights.astype(np.float32), metric.astype(np.float32), keys, lossy)


def measure(embedder: Embedder, site: Site, coach: Coach) -> tuple[list[Table], Tensor | None]:
    """Each vocabulary's rows with the loss's curvature around them, and any side features by row.

    The embedder must hold one plain table under an exact index.
    """
    index, dictionary = embedder.index, site.dictionary
    weights = torch.zeros(index.rows, dtype=torch.float64)
    metrics = torch.zeros(len(index.starts) - 1, site.width, site.width, dtype=torch.float64)
    starts = torch.from_numpy(index.starts)
    side = torch.zeros(index.rows, site.side_dim) if site.side_dim else None
    for ids, slopes in coach.slopes(embedder):
        rows, slopes = ids.rows.cpu(), slopes.cpu()
        weights.index_add_(0, rows, slopes.square().mean(1).double())
        owners = torch.bucketize(rows, starts[1:], right=True)
        parts = slopes.split(torch.bincount(owners, minlength=len(metrics)).tolist())
        metrics += torch.stack([part.T @ part for part in parts])
        if side is not None and ids.side is not None:
            side[rows] = ids.side.detach().cpu()
            side[starts[:-1]] = 0
    keys, places = site.keys_by_row(index), dictionary.rows(index)
    counts = np.bincount(places, dictionary.counts, index.rows)
    share = np.full(index.rows, coach.measured_share)
    if (own := coach.own_counts()) is not None:  # a row that is absent today still matters
        share *= (np.bincount(places, own, index.rows) + 1e-9) / np.maximum(counts, 1)
    values = embedder.layer.get_parameter("table.weight").detach().cpu().numpy()
    measured, products = coach.team.total(weights.numpy()), coach.team.total(metrics.numpy())
    tables = [
        table(values[a:b], measured[a:b], counts[a:b], share[a:b], product, keys[a + 1 : b], hashed)
        for (a, b), product, hashed in zip(
            pairwise(index.starts), products, dictionary.hashed, strict=True
        )
    ]
    if side is not None and coach.team.size > 1:
        every = torch.stack(coach.team.gather(side))
        side = every.gather(0, every.abs().argmax(0, keepdim=True))[0]
    return tables, side
