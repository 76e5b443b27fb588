"""Reading and updating a few rows of a table. `kernels.train.rows` describes the records."""

import torch
from torch import Tensor

from leanrec.kernels.train.rows import blend_records, decay_records, gather_into, update_records
from leanrec.ops.tensors import array, empty, use_kernels


def _decayed(records: Tensor, clock: float) -> Tensor:
    return records[:, :-2] * ((records[:, -1:] - clock) * records[:, -2:-1].rsqrt()).exp()


def gather(records: Tensor, rows: Tensor, clock: float) -> Tensor:
    """The weights of `rows` as they stand at `clock`. Nothing is written."""
    if not use_kernels(records):
        return _decayed(records[rows], clock)
    out = empty(len(rows), records.shape[1] - 2)
    gather_into(records.numpy(), array(rows), clock, out.numpy())
    return out


def update(
    records: Tensor, rows: Tensor, clock: float, values: Tensor, gradient: Tensor, rate: float
) -> None:
    """Step distinct `rows` from the `values` gathered at `clock`, against their summed gradient."""
    if use_kernels(records):
        update_records(records.numpy(), array(rows), clock, array(values), array(gradient), rate)
        return
    summed = records[rows, -2:-1] + gradient.square().mean(1, keepdim=True)
    moved = values.detach() - rate * summed.rsqrt() * gradient
    records[rows] = torch.cat([moved, summed, torch.full_like(summed, clock)], 1)


def apply_decay(records: Tensor, clock: float) -> None:
    """Bring every row up to `clock`, and count from zero again."""
    if use_kernels(records):
        decay_records(records.numpy(), clock)
        return
    records[:, :-2] = _decayed(records, clock)
    records[:, -1] = 0


def blend(records: Tensor, clock: float, mean: Tensor, weight: float) -> None:
    """Move `mean` by `weight` of the way to the rows as they stand at `clock`."""
    if use_kernels(records) and mean.is_contiguous():
        blend_records(records.numpy(), clock, mean.numpy(), weight)
    else:
        mean.lerp_(_decayed(records, clock), weight)
