"""A batch's embedded fields, as the views that backbones ask for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.examples import Batch, Layout
from leanrec.ops.bags import pool, take
from leanrec.ops.project import project
from leanrec.ops.stack import stack
from leanrec.ops.sums import sums
from leanrec.ops.tensors import padded

Lists = dict[int, tuple[Tensor, Tensor]]

_FEW_FIELDS = 4  # for which a batch of tiny matrix products is slower than multiplying the pairs


def pair_products(vectors: Tensor) -> Tensor:
    """From `[batch, fields, dim]` to the dot product of each field with each later one."""
    count = vectors.shape[1]
    left, right = torch.triu_indices(count, count, 1, device=vectors.device)
    if count <= _FEW_FIELDS:
        return (vectors.index_select(1, left) * vectors.index_select(1, right)).sum(2)
    return (vectors @ vectors.mT).flatten(1).index_select(1, left * count + right)


def read_out_torch(rows: Tensor, weights: Tensor) -> Tensor:
    """`kernels.forward.readout`, from `[batch, fields, width]` to `[batch, outputs]`."""
    summed = rows.sum(1)
    if axes := weights.shape[1] - rows.shape[2]:
        products = 0.5 * (summed * summed - (rows * rows).sum(1))
        summed = torch.cat([summed, products[:, :axes]], 1)
    return nn.functional.linear(summed, weights).float()


class Items:
    """The items of a batch's lists. `vectors` is `[items, dim]`, and `lengths` is `[batch, 1]`.

    A few items at the end may be padding, which `sum` leaves out.
    """

    def __init__(self, matrix: Tensor, rows: Tensor, offsets: Tensor, dim: int) -> None:
        self._bags = (matrix, rows, offsets)
        self.vectors = take(matrix, padded(rows))[:, :dim]
        self._examples = padded(torch.repeat_interleave(offsets.diff(), output_size=len(rows)))
        self.lengths = offsets.diff()[:, None]

    def spread(self, values: Tensor) -> Tensor:
        """`[batch, n]` values, repeated for each item of their example."""
        return take(values, self._examples)

    def sum(self, weights: Tensor) -> Tensor:
        """`[batch, dim]`: each list's vectors, times their `[items, 1]` weights, added up."""
        weights = weights[: len(self._bags[1]), 0]
        return pool(*self._bags, weights)[:, : self.vectors.shape[1]]


@dataclass
class Fields:
    """Field `f` of example `b` is `matrix[index[f, b]]`: `dim` floats, then any linear weight.

    No view is computed until it is asked for, and each reads the matrix of distinct rows directly.
    """

    matrix: Tensor
    index: Tensor
    vocabs: np.ndarray
    """For each field, which run of the matrix's rows it reads."""
    starts: np.ndarray
    """Where each run starts."""
    dim: int
    lists: Lists
    """A list field's items as rows of the matrix, and where each list starts. Its vector in the
    other views is the mean of its items."""
    numbers: Tensor | None = None
    """`[batch, numbers]`: the continuous features, if the model has any."""

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        return sums(self.matrix, self.index, self.vocabs, self.starts, self.dim)

    def linear(self) -> Tensor:
        """`[batch]`: the sum of the linear weights."""
        return self._sums[0]

    def pairwise(self) -> Tensor:
        """`[batch]`: the sum of the dot products of all pairs of fields."""
        return self._sums[1]

    def read_out(self, weights: Tensor) -> Tensor:
        """`[batch, outputs]`: those two sums, with each output's weight for each float of a row."""
        rows = take(self.matrix, self.index.T.flatten())
        return read_out_torch(rows.unflatten(0, self.index.T.shape), weights)

    def stacked(self) -> Tensor:
        """`[batch, fields, dim]`"""
        return stack(self.matrix, self.index, self.vocabs, self.dim)

    def products(self) -> Tensor:
        """`[batch, pairs]`: the dot product of each pair of fields."""
        return pair_products(self.stacked())

    def flat(self) -> Tensor:
        """`[batch, fields * dim]`"""
        return self.stacked().flatten(1)

    def vector(self, field: int) -> Tensor:
        """`[batch, dim]`: one field."""
        return take(self.matrix, self.index[field])[:, : self.dim]

    def items(self, field: int) -> "Items":
        """A list field's items, one by one."""
        return Items(self.matrix, *self.lists[field], self.dim)

    def through(self, layer: nn.Linear) -> Tensor:
        """`layer(flat())`, with less arithmetic."""
        return project(self.matrix, self.index, self.vocabs, self.starts, layer.weight, layer.bias)


def arrange(
    layout: Layout, batch: Batch, starts: np.ndarray, inverse: Tensor
) -> tuple[Tensor, np.ndarray, np.ndarray, Lists]:
    """`index`, `vocabs`, `starts` and `lists`, from the place of each ID among the distinct ones.

    The mean of each list is to be one more row of the matrix, in a vocabulary of its field's own.
    """
    vocabs = np.array(layout.vocabs)
    if not batch.offsets:
        return inverse.view(len(vocabs), batch.size), vocabs, starts, {}
    rows = list(inverse.split(np.diff(batch.starts).tolist()))
    lists = {}
    for field, bounds in zip(layout.lists.tolist(), batch.offsets, strict=True):
        lists[field] = rows[field], torch.from_numpy(bounds).to(inverse.device)
        vocabs[field] = len(starts) - 1
        starts = np.append(starts, starts[-1] + batch.size)
        rows[field] = torch.arange(*starts[-2:].tolist(), dtype=torch.int32, device=inverse.device)
    return torch.stack(rows), vocabs, starts, lists
