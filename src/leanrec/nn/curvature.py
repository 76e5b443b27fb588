"""How much each row of a trained table matters to the loss, and in which directions."""

import numpy as np
import torch
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Coach, Site
from leanrec.storage.allocation import Table

_LEANING = 8  # occurrences' worth of trust in what a row's count suggests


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
    keys = site.keys_by_row(index)
    counts = np.bincount(dictionary.rows(index), dictionary.counts, index.rows)
    values = embedder.layer.get_parameter("table.weight").detach().cpu().numpy()
    tables = []
    for start, stop, metric, hashed in zip(
        index.starts, index.starts[1:], metrics.numpy(), dictionary.hashed, strict=False
    ):
        measured, seen = weights.numpy()[start:stop], np.maximum(counts[start:stop], 1)
        # A rare row's few slopes say little.
        smoothed = (measured + _LEANING * measured.sum() / seen.sum()) * seen / (seen + _LEANING)
        metric = metric + np.eye(site.width) * (1e-3 * metric.trace() / site.width + 1e-30)
        metric = (metric * site.width / metric.trace()).astype(np.float32)
        smoothed = (smoothed + 1e-12).astype(np.float32)
        tables.append(Table(values[start:stop], smoothed, metric, keys[start + 1 : stop], hashed))
    return tables, side
