"""A batch's embedded fields, as the views that backbones ask for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.kernels.project import project
from leanrec.kernels.stack import stack, take
from leanrec.kernels.sums import sums


@dataclass
class Fields:
    """Field `f` of example `b` is `matrix[index[f, b]]`: `dim` floats, then any linear weight.

    No view is computed until it is asked for, and each reads the matrix of distinct rows directly.
    """

    matrix: Tensor
    index: Tensor
    owners: np.ndarray
    """For each field, which run of the matrix's rows it reads."""
    starts: np.ndarray
    """Where each run starts."""
    dim: int
    lists: dict[int, tuple[Tensor, Tensor]]
    """A list field's items as rows of the matrix, and where each list starts. Its vector in the
    other views is the mean of its items."""
    numbers: Tensor | None = None
    """`[batch, numbers]`: the continuous features, if the model has any."""

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        return sums(self.matrix, self.index, self.owners, self.dim)

    def linear(self) -> Tensor:
        """`[batch]`: the sum of the linear weights."""
        return self._sums[0]

    def pairwise(self) -> Tensor:
        """`[batch]`: the sum of the dot products of all pairs of fields."""
        return self._sums[1]

    def stacked(self) -> Tensor:
        """`[batch, fields, dim]`"""
        return stack(self.matrix, self.index, self.owners, self.dim)

    def flat(self) -> Tensor:
        """`[batch, fields * dim]`"""
        return self.stacked().flatten(1)

    def vector(self, field: int) -> Tensor:
        """`[batch, dim]`: one field."""
        return take(self.matrix, self.index[field])[:, : self.dim]

    def items(self, field: int) -> tuple[Tensor, Tensor]:
        """A list field's `[items, dim]` vectors, and the example that each belongs to."""
        rows, offsets = self.lists[field]
        examples = torch.repeat_interleave(offsets.diff(), output_size=len(rows))
        return take(self.matrix, rows)[:, : self.dim], examples

    def through(self, layer: nn.Linear) -> Tensor:
        """`layer(flat())`, with less arithmetic."""
        return project(self.matrix, self.index, self.owners, self.starts, layer.weight, layer.bias)
