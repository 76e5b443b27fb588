"""A table whose vocabularies learn how much each of their axes matters: `e = gain[v] * W[row]`.

One L2 penalty cannot suit every column. A gain that shrinks is a stronger penalty on its axis, so
columns that interact with nothing stay out of the noise, and leave little to be packed.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.host import paging
from leanrec.nn.basis import SharedVectors
from leanrec.nn.layer import FusedLookup, Ids, Layer
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.rows import Rows
from leanrec.ops.bags import take
from leanrec.ops.tensors import paged_like

# From a low start, only what the labels keep asking for grows. That takes time.
_FIRST_GAIN = 0.5
_LEAST_STEPS = 1000


class GainedTable(Layer):
    """For training only. Vocabulary `v` has the rows `starts[v]:starts[v + 1]`."""

    ends: Tensor

    def __init__(
        self, starts: np.ndarray, width: int, steps: float, shared: SharedVectors | None = None
    ) -> None:
        super().__init__(width, None)
        self.shared = shared
        self.table = Rows(int(starts[-1]), width, distinct=True)
        first = math.log(_FIRST_GAIN if steps >= _LEAST_STEPS else 1)
        self.log_gains = nn.Parameter(torch.full((len(starts) - 1, width), first))
        self.register_buffer("ends", torch.tensor(starts[1:]), persistent=False)

    def lookup(self, ids: Ids) -> Tensor:
        vocabs = torch.bucketize(ids.rows, self.ends, right=True, out_int32=True)
        values = self.table(ids.rows)
        values = self.shared(ids.rows, values) if self.shared else values
        return values * take(self.log_gains.exp(), vocabs)

    def fused_lookup(self) -> FusedLookup:
        return FusedLookup(self.table, self.log_gains, shared=self.shared)

    def _add_shared(self, out: Tensor) -> None:
        weight = self.table.weight.detach()
        rows = torch.arange(len(weight), device=weight.device)
        for block in paging.blocks(weight, out):
            out[block] = self.shared(rows[block], weight[block]) if self.shared else weight[block]

    @torch.no_grad()
    def before_gains(self) -> Tensor:
        """A copy of all the rows, with their shared parts."""
        out = paged_like(self.table.weight)
        self._add_shared(out)
        return out

    @torch.no_grad()
    def folded(self) -> TableEmbedding:
        """The plain table of the same vectors. It takes over this one's memory."""
        weight = self.table.weight.detach()
        if self.shared:
            self._add_shared(weight)
        parts = weight.tensor_split(self.ends[:-1].tolist())
        for part, gains in zip(parts, self.log_gains.exp(), strict=True):
            for block in paging.blocks(part):
                part[block].mul_(gains)
        return TableEmbedding.of(self.table)
