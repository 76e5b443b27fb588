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

from leanrec.host import paging
from leanrec.nn import allocation, paged_allocation, sharded_allocation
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
_TOLERANCE = 0.0001
_NOTICEABLE = 0.001
_FINER = 6
_RETRIES = 2
_RUN = 32  # rows of one vocabulary that are turned together


class _Rounded(Layer):
    """Tiered rows that still learn. The gradient passes straight through the rounding."""

    tiers: Tensor
    halves: Tensor
    steps: Tensor
    starts: Tensor
    framed: Tensor

    def __init__(self, groups: list[Group]) -> None:
        super().__init__(groups[0].bits.shape[1], None)
        coordinates = paging.joined([group.coordinates for group in groups])
        self._groups = [replace(group, coordinates=np.empty(0)) for group in groups]
        self.table = Rows.of(torch.from_numpy(coordinates), distinct=True, decay=0)
        width = self.embedding_dim
        frames = np.tile(np.eye(1 + width, width, -1, np.float32), (len(groups), 1, 1))
        for frame, group in zip(frames, groups, strict=True):
            if group.frame is not None:
                frame[: len(group.frame)] = group.frame
        self.frames = nn.Parameter(torch.from_numpy(frames))
        firsts = np.cumsum([0, *(len(group.bits) for group in groups)])
        buffers = {
            "tiers": [group.tiers + first for group, first in zip(groups, firsts, strict=False)],
            "halves": [half_range(group.bits) for group in groups],
            "steps": [group.steps for group in groups],
            "starts": [np.cumsum([len(group.tiers) for group in groups])],
            "framed": [np.array([[[group.frame is not None]] for group in groups])],
        }
        for name, parts in buffers.items():
            self.register_buffer(name, torch.from_numpy(paging.joined(parts)), persistent=False)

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
        with torch.autocast(rows.device.type, enabled=False):
            return self._turned(coordinates, torch.bucketize(rows, self.starts, right=True))

    def _turned(self, coordinates: Tensor, vocabs: Tensor) -> Tensor:
        """Each row through its vocabulary's frame, in one product. The `vocabs` are in order."""
        counts = torch.bincount(vocabs, minlength=len(self.frames))
        runs = (counts + _RUN - 1) // _RUN
        gaps = runs * _RUN - counts
        places = torch.arange(len(vocabs), device=vocabs.device) + (gaps.cumsum(0) - gaps)[vocabs]
        frames = torch.where(self.framed, self.frames, self.frames.detach())
        frames = frames.index_select(0, torch.repeat_interleave(runs))
        padded = coordinates.new_zeros(len(frames) * _RUN, coordinates.shape[1])
        padded = padded.index_copy(0, places, coordinates).unflatten(0, (-1, _RUN))
        turned = torch.baddbmm(frames[:, :1], padded, frames[:, 1:])
        return turned.flatten(0, 1).index_select(0, places)

    def packed(self) -> TableEmbedding:
        """The same vectors, read-only."""
        coordinates = np.split(self.table.weight.detach().cpu().numpy(), self.starts.tolist()[:-1])
        frames = self.frames.detach().cpu().numpy()
        groups = []
        for group, part, frame in zip(self._groups, coordinates, frames, strict=True):
            learned = None if group.frame is None else frame[: len(group.frame)]
            groups.append(replace(group, coordinates=part, frame=learned))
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

    def size(shares: list[Share]) -> int:
        index, _, groups = _indexed(tables, shares)
        return section.size(size_template(index, groups))

    if isinstance(tables[0], sharded_allocation.ShardedTable):
        shares = sharded_allocation.allocate(tables, size, budget, tolerance)
    else:
        share = paged_allocation.share if paging.is_on() else allocation.share
        shares = allocation.allocate(tables, size, budget, tolerance, share)
    return arrange(tables, shares) if shares else None


def _indexed(
    tables: list[allocation.Table], shares: list[Share]
) -> tuple[KeyIndex, list[np.ndarray], list[Group]]:
    """The index of the kept keys, their order in each group, and groups with only tiers in it."""
    pairs = zip(tables, shares, strict=True)
    keys = np.concatenate([np.append(0, share.keys(table)) for table, share in pairs])
    starts = np.cumsum([0, *(len(share.kept) for share in shares)])
    paging.release()
    index, sources = KeyIndex.remap(keys, starts, True, [table.lossy for table in tables])
    orders = [(rows - rows[0]).astype(np.int32) for rows in np.split(sources, starts[1:-1])]
    groups = [
        replace(share.group, tiers=share.group.tiers[order])
        for share, order in zip(shares, orders, strict=True)
    ]
    return index, orders, groups


def arrange(tables: list[allocation.Table], shares: list[Share]) -> tuple[KeyIndex, list[Group]]:
    """The index of the kept keys, and the groups with their rows in its order."""
    index, orders, groups = _indexed(tables, shares)
    paging.release()
    for group, share, order in zip(groups, shares, orders, strict=True):
        group.coordinates = share.coordinates(order)
    return index, groups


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
        tables, _ = measure(embedder, site, hooks)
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
            embedder.layer = _Rounded(groups)
            has_room = section.size(size_template(embedder.index, groups)) < 0.9 * budget
            if not (has_room and found) or self.tolerance or site.unit:
                break
            if hooks.validate() < loss * (1 + _NOTICEABLE):
                break
            damage /= _FINER
        del tables, found, groups
        yield Stage("Rounding", "finetune", enough=loss * (1 + _HARMLESS))

    def freeze(self, embedder: Embedder) -> Embedder:
        layer = embedder.layer
        return (
            Embedder(embedder.index, layer.packed(), 32)
            if isinstance(layer, _Rounded)
            else embedder
        )
