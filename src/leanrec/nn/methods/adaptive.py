"""`adaptive`: a trained table, rounded to as many bits as each row and axis is worth.

A row is `centre + z @ basis`, where each vocabulary has its own centre and basis, and the
precision of `z` depends on the row's tier. A row that is not worth its key is dropped, and its ID
reads the unseen row. `nn.allocation` makes those choices from the loss's curvature, and the dense
layers then learn to suit the rounded rows.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import nn

from leanrec.host import paging
from leanrec.nn import allocation, sharded_allocation
from leanrec.nn.allocation import Share
from leanrec.nn.basis import SharedVectors
from leanrec.nn.curvature import measure
from leanrec.nn.embedder import Embedder
from leanrec.nn.method import Method, Site, Stage, TrainerHooks
from leanrec.nn.methods.gained import GainedTable
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.tiers import Table
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits
from leanrec.storage.section import Tree
from leanrec.storage.tiered import Group, TieredRows

_HARMLESS = 0.0003  # of the loss
_TOLERANCE = 0.0001
_NOTICEABLE = 0.001
_FINER = 6
_RETRIES = 2


def size_template(index: KeyIndex, groups: list[Group]) -> Tree:
    """A state as large as that of an embedder of these groups can be."""
    with torch.device("meta"):
        layer = TableEmbedding(index.rows, groups[0].bits.shape[1])
    return Embedder(index, layer, 32).size_template(
        table=(TieredRows.kind, TieredRows.size_template(groups))
    )


def packed_within(
    tables: list[Table], budget: float, tolerance: float
) -> tuple[KeyIndex, list[Group]] | None:
    """The best rounding of the tables whose embedder fits the budget, if any does."""
    is_sharded = isinstance(tables[0], sharded_allocation.ShardedTable)
    allocate = sharded_allocation.allocate if is_sharded else allocation.allocate
    shares = allocate(tables, _size, budget, tolerance)
    return arrange(shares) if shares else None


def _indexed(shares: list[Share]) -> tuple[KeyIndex, list[np.ndarray]]:
    """The index of the kept keys, and their order in each share."""
    keys = np.concatenate([share.keys() for share in shares])
    starts = np.cumsum([0, *(len(share.kept) for share in shares)])
    paging.release()
    index, sources = KeyIndex.remap(keys, starts, True, [share.table.lossy for share in shares])
    paging.release()
    return index, [(rows - rows[0]).astype(np.int32) for rows in np.split(sources, starts[1:-1])]


def _size(shares: list[Share]) -> int:
    index, orders = _indexed(shares)
    outlines = [share.outline(order) for share, order in zip(shares, orders, strict=True)]
    return section.size(size_template(index, outlines))


def arrange(shares: list[Share]) -> tuple[KeyIndex, list[Group]]:
    """The index of the kept keys, and the groups with their rows in its order."""
    index, orders = _indexed(shares)
    return index, [share.group(order) for share, order in zip(shares, orders, strict=True)]


class Adaptive(Method):
    """Trains a full table, and then spends the budget on it."""

    name = "adaptive"
    updatable = True
    takes_bases = True
    last = True  # it must round a network that has finished changing
    bits: Bits | None = 8
    """Bits per weight of the backbone."""
    tolerance: float | None = Field(None, gt=0, lt=1)
    """The share of the loss that rounding may add before more bytes are spent on it. By
    default it is 0.0001, and less if validation shows that rounding has cost over 0.1%."""

    def _nothing(self, site: Site) -> tuple[KeyIndex, list[Group]]:
        index = site.index(0)
        return index, [allocation.empty_group(site.width)] * index.rows

    def suits(self, site: Site) -> bool:
        return True  # it narrows each row as far as it needs to

    def smallest(self, site: Site) -> int:
        return section.size(size_template(*self._nothing(site)))

    def build(self, site: Site) -> Embedder:
        index = site.full_index()
        if site.unit:  # gains weigh one column against another
            return Embedder(index, TableEmbedding(index.rows, site.width), 32)
        shared = SharedVectors(index, site.bases, site.width) if site.bases else None
        return Embedder(index, GainedTable(index.starts, site.width, site.steps, shared), 32)

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        yield Stage("Training")
        if isinstance(embedder.layer, GainedTable):
            embedder.layer = embedder.layer.folded()
        yield from self.rounding(embedder, site, hooks)

    def rounding(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        """Spend the budget on the embedder's trained table."""
        if site.unit and not site.side_dim:  # no bits go on lengths that nothing reads
            vectors = embedder.layer.get_parameter("table.weight").detach()[:, : site.unit]
            vectors.copy_(nn.functional.normalize(vectors))
        tables, _ = measure(embedder, site, hooks, tempered=not site.unit)
        hooks.use_soft_labels()
        tolerance = self.tolerance or _TOLERANCE
        if site.unit and not self.tolerance:  # a ranking forgives more than a loss does
            tolerance = 0.001 if site.budget is None else 0.0002
        budget = site.budget or math.inf
        loss = hooks.loss
        damage = tolerance * hooks.total_loss
        for _ in range(1 + _RETRIES):
            found = packed_within(tables, budget, damage)
            embedder.index, groups = found or self._nothing(site)
            embedder.layer = TableEmbedding.of(TieredRows.pack(groups))
            has_room = section.size(size_template(embedder.index, groups)) < 0.9 * budget
            if not (has_room and found) or self.tolerance or site.unit:
                break
            if hooks.validate() < loss * (1 + _NOTICEABLE):
                break
            damage /= _FINER
        del tables, found, groups
        yield Stage("Rounding", "finetune", enough=loss * (1 + _HARMLESS))
