"""How much each row of a trained table matters to the loss, and in which directions."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.host import paging
from leanrec.nn import sharded_allocation
from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Site, TrainerHooks
from leanrec.nn.tiers import SAMPLED_ROWS, Table

_LEANING = 8  # occurrences' worth of trust in what a row's count suggests
_COUNT_POWER = 0.8
_CURVATURE_POWER = 0.4


def table(
    values: np.ndarray,
    measured: np.ndarray,
    counts: np.ndarray,
    share: float | np.ndarray,
    products: np.ndarray,
    keys: np.ndarray,
    lossy: bool,
) -> Table:
    """Rows with their curvature, from gradients taken on a `share` of their `counts`.

    `measured` sums each row's mean squared gradients, and `products` their outer products.
    """
    seen = np.maximum(counts, 1)
    width = values.shape[1]
    # A rare row's few gradients say little.
    usual = measured.sum() / np.sum(share * seen)
    weights = (measured + _LEANING * usual) * seen / (share * seen + _LEANING) + 1e-12
    metric = products + np.eye(width) * (1e-3 * products.trace() / width + 1e-30)
    metric *= width / metric.trace()
    return Table(values, weights.astype(np.float32), metric.astype(np.float32), keys, lossy)


def _tempered(weights: np.ndarray, counts: np.ndarray, shards: ProcessGroup) -> np.ndarray:
    """The weights closer together, with the same sum.

    Few bits move a row far. A rare or a sure row then loses more than the curvature where it stood
    says, as the curvature grows on the way to the mean.
    """
    seen = np.maximum(counts, 1)
    closer = seen**_COUNT_POWER * (weights / seen) ** _CURVATURE_POWER
    before, after = shards.all_reduce(np.array([weights.sum(dtype=np.float64), closer.sum()]))
    return (closer * (before / after)).astype(np.float32)


def _table_of(
    by_row: list[np.ndarray],
    products: np.ndarray,
    lossy: bool,
    tempered: bool,
    shards: ProcessGroup = SINGLE,
) -> Table:
    values, measured, counts, share, keys = by_row
    found = table(values, measured, counts, share, products, keys[1:], lossy)
    if tempered:
        found.weights = _tempered(found.weights, counts, shards)
    return found


def _sharded_table(
    by_row: list[np.ndarray], products: np.ndarray, lossy: bool, tempered: bool, world: ProcessGroup
) -> Table:
    """A vocabulary is gathered if it is no larger than its sample would be."""
    if sum(world.gather(len(by_row[0]))) > SAMPLED_ROWS:
        shard = _table_of(by_row, products, lossy, tempered, world)
        return sharded_allocation.of_shard(shard, world)
    whole = [
        sharded_allocation.joined(list(one)) for one in zip(*world.gather(by_row), strict=True)
    ]
    return sharded_allocation.of_whole(_table_of(whole, products, lossy, tempered), world)


def measure(
    embedder: Embedder, site: Site, hooks: TrainerHooks, tempered: bool = False
) -> tuple[list[Table], Tensor | None]:
    """Each vocabulary's rows with the loss's curvature around them, and any side features by row.

    The embedder must hold one plain table under an exact index.
    """
    index = embedder.index
    vocabulary = site.dictionary
    weights = torch.zeros(index.rows, dtype=torch.float64)
    metrics = torch.zeros(len(index.starts) - 1, site.width, site.width, dtype=torch.float64)
    starts = torch.from_numpy(index.starts)
    side = torch.zeros(index.rows, site.side_dim) if site.side_dim else None
    for ids, grads in hooks.grads(embedder):
        rows = ids.rows.cpu()
        grads = grads.cpu()
        weights.index_add_(0, rows, grads.square().mean(1).double())
        vocabs = torch.bucketize(rows, starts[1:], right=True)
        parts = grads.split(torch.bincount(vocabs, minlength=len(metrics)).tolist())
        metrics += torch.stack([part.T @ part for part in parts])
        if side is not None and ids.side is not None:
            side[rows] = ids.side.detach().cpu()
            side[starts[:-1]] = 0
    paging.release()
    keys = paging.stored(site.keys_by_row(index))
    places = vocabulary.rows(index)
    counts = np.bincount(places, vocabulary.counts, index.rows)
    share = np.full(index.rows, hooks.measured_share)
    if (own := hooks.own_counts()) is not None:  # a row that is absent today still matters
        share *= (np.bincount(places, own, index.rows) + 1e-9) / np.maximum(counts, 1)
    del places
    paging.release()
    values = embedder.layer.get_parameter("table.weight").detach().cpu().numpy()
    shards = embedder.world  # a shard's gradients are already those of every rank
    measured = weights.numpy() if shards else hooks.world.all_reduce(weights.numpy())
    products = hooks.world.all_reduce(metrics.numpy())
    table_of = partial(_sharded_table, world=shards) if shards else _table_of
    tables = [
        table_of(
            [one[a:b] for one in (values, measured, counts, share, keys)], product, hashed, tempered
        )
        for (a, b), product, hashed in zip(
            pairwise(index.starts), products, vocabulary.hashed, strict=True
        )
    ]
    if side is not None and hooks.world.size > 1:
        every = torch.stack(hooks.world.gather(side))
        side = every.gather(0, every.abs().argmax(0, keepdim=True))[0]
    return tables, side
