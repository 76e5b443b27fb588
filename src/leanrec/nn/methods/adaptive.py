"""`adaptive`: a trained table, rounded to as many bits as each row and axis is worth.

A row is `centre + round(z) @ basis`, where each vocabulary has its own centre and basis, and the
rounding of `z` depends on the row's tier. A row that is not worth its key is dropped, and its ID
reads the unseen row. `storage.allocation` makes those choices from the loss's curvature, and
training then continues through the rounding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from leanrec.nn import allocation
from leanrec.nn.allocation import Share
from leanrec.nn.basis import SharedVectors
from leanrec.nn.curvature import measure
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site, Stage, TrainerHooks
from leanrec.nn.methods.gained import GainedTable
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.rows import Rows
from leanrec.storage import section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits
from leanrec.storage.section import Tree
from leanrec.storage.tiered import Group, TieredRows, half_range

_HARMLESS = 0.0003  # of the loss


class _Rounded(Layer):
    """Tiered rows that still learn. The gradient passes straight through the rounding."""

    tiers: Tensor
    halves: Tensor
    steps: Tensor
    starts: Tensor

    def __init__(self, groups: list[Group]) -> None:
        super().__init__(groups[0].bits.shape[1], None)
        self._groups = groups
        coordinates = np.concatenate([group.coordinates for group in groups])
        self.table = Rows.of(torch.from_numpy(coordinates), distinct=True, decay=0)
        frames = [np.empty(0) if group.frame is None else group.frame for group in groups]
        self.frames = nn.ParameterList(torch.tensor(frame, dtype=torch.float32) for frame in frames)
        firsts = np.cumsum([0, *(len(group.bits) for group in groups)])
        buffers = {
            "tiers": [group.tiers + first for group, first in zip(groups, firsts, strict=False)],
            "halves": [half_range(group.bits) for group in groups],
            "steps": [group.steps for group in groups],
            "starts": [np.cumsum([len(group.tiers) for group in groups])],
        }
        for name, parts in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.concatenate(parts)), persistent=False)

    def lookup(self, ids: Ids) -> Tensor:
        rows = ids.rows
        exact = self.table(rows)
        tiers = self.tiers[rows]
        with torch.no_grad():
            half = self.halves.index_select(0, tiers)
            step = self.steps.index_select(0, tiers)
            scaled = exact / step
            rounded = ((scaled + half).round().clamp(min=0).minimum(2 * half) - half) * step
            inside = (scaled.abs() < half + 1) & (half > 0)
        coordinates = rounded + (exact - exact.detach()) * inside
        vocabs = torch.bucketize(rows, self.starts, right=True)  # these come in order
        parts = coordinates.split(torch.bincount(vocabs, minlength=len(self.frames)).tolist())
        with torch.autocast(rows.device.type, enabled=False):
            return torch.cat(
                [
                    torch.addmm(frame[0], part[:, : len(frame) - 1], frame[1:])
                    if len(frame)
                    else part
                    for part, frame in zip(parts, self.frames, strict=True)
                ]
            )

    def packed(self) -> TableEmbedding:
        """The same vectors, read-only."""
        coordinates = np.split(self.table.weight.detach().cpu().numpy(), self.starts.tolist()[:-1])
        groups = [
            replace(
                group, coordinates=part, frame=frame.detach().cpu().numpy() if len(frame) else None
            )
            for group, part, frame in zip(self._groups, coordinates, self.frames, strict=True)
        ]
        return TableEmbedding.of(TieredRows.pack(groups))


def size_template(index: KeyIndex, groups: list[Group]) -> Tree:
    """A state as large as that of an embedder of these groups can be."""
    with torch.device("meta"):
        layer = TableEmbedding(index.rows, groups[0].bits.shape[1])
    return Embedder(index, layer, 32).size_template(
        table=(TieredRows.kind, TieredRows.size_template(groups))
    )


def packed_within(
    tables: list[allocation.Table], budget: float, tolerance: float
) -> tuple[KeyIndex, list[Group]] | None:
    """The best rounding of the tables whose embedder fits the budget, if any does."""
    shares = allocation.allocate(
        tables,
        lambda shares: section.size(size_template(*arrange(tables, shares))),
        budget,
        tolerance,
    )
    return arrange(tables, shares) if shares else None


def arrange(tables: list[allocation.Table], shares: list[Share]) -> tuple[KeyIndex, list[Group]]:
    """The index of the kept keys, and the groups with their rows in its order."""
    pairs = zip(tables, shares, strict=True)
    keys = [np.r_[0, table.keys[share.kept[1:] - 1]] for table, share in pairs]
    starts = np.cumsum([0, *map(len, keys)])
    lossy = [table.lossy for table in tables]
    index, sources = KeyIndex.remap(np.concatenate(keys), starts, True, lossy)
    groups = []
    for share, rows in zip(shares, np.split(sources, starts[1:-1]), strict=True):
        order = rows - rows[0]
        group = share.group
        groups.append(
            replace(group, coordinates=group.coordinates[order], tiers=group.tiers[order])
        )
    return index, groups


class Adaptive(Method):
    """Trains a full table, and then spends the budget on it."""

    name = "adaptive"
    updatable = True
    last = True  # it must round a network that has finished changing
    bits: Bits | None = 8
    """Bits per weight of the backbone."""
    tolerance: float | None = Field(None, gt=0, lt=1)
    """The share of the loss that rounding may add before more bytes are spent on it: 0.001
    without a budget, and 0.0002 with one."""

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
        tables, _ = measure(embedder, site, hooks)
        hooks.use_soft_labels()
        tolerance = self.tolerance or (0.001 if site.budget is None else 0.0002)
        found = packed_within(tables, site.budget or math.inf, tolerance * hooks.total_loss)
        embedder.index, groups = found or self._nothing(site)
        embedder.layer = _Rounded(groups)
        yield Stage("Rounding", "finetune", enough=hooks.loss * (1 + _HARMLESS))

    def freeze(self, embedder: Embedder) -> Embedder:
        layer = embedder.layer
        return (
            Embedder(embedder.index, layer.packed(), 32)
            if isinstance(layer, _Rounded)
            else embedder
        )
