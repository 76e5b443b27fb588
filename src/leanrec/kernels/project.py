"""The first dense layer, fused with the gather so that it does less arithmetic.

A field with few distinct IDs in the batch multiplies each distinct row by its part of the layer
once, and every example adds the product it needs. The other fields take the plain product.
`matrix`, `index` and `owners` are as in `sums`; owner `o` has the rows `starts[o]:starts[o + 1]`.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from leanrec.kernels.jit import share, threaded
from leanrec.kernels.simd import LANES, load, store
from leanrec.kernels.stack import gather_fields, scatter_fields, stack, stack_plain
from leanrec.kernels.tensors import array, compute_dtype, use_kernels

_TILE = 4 * LANES
_LEAST_WORK = 2_000_000  # multiplications per field below which the extra calls cost more
_FEW = {torch.float32: 0.45, torch.bfloat16: 0.06}  # distinct rows per example


@threaded
def _add_rows(tasks: int, products: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[example] += products[rows[example]].sum(0)`."""
    (batch, fields), units = rows.shape, out.shape[1]
    for task in prange(tasks):
        first, last = share(task, tasks, batch)
        for example in range(first, last):
            for column in range(0, units - _TILE + 1, _TILE):
                to = example * units + column
                a, b = load(out, to, LANES), load(out, to + LANES, LANES)
                c, d = load(out, to + 2 * LANES, LANES), load(out, to + 3 * LANES, LANES)
                for field in range(fields):
                    at = rows[example, field] * units + column
                    a, b = a + load(products, at, LANES), b + load(products, at + LANES, LANES)
                    c = c + load(products, at + 2 * LANES, LANES)
                    d = d + load(products, at + 3 * LANES, LANES)
                store(out, to, LANES, a)
                store(out, to + LANES, LANES, b)
                store(out, to + 2 * LANES, LANES, c)
                store(out, to + 3 * LANES, LANES, d)
            for column in range(units - units % _TILE, units, LANES):
                to, left = example * units + column, units - column
                a = load(out, to, left)
                for field in range(fields):
                    a = a + load(products, rows[example, field] * units + column, left)
                store(out, to, left, a)


@threaded
def _spread_rows(tasks: int, gradient: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[rows[example]] += gradient[example]`. No two fields share a row."""
    (batch, fields), units = rows.shape, out.shape[1]
    whole = units - units % LANES
    for task in prange(tasks):
        for example in range(batch):
            source = example * units
            for field in range(np.int64(task), fields, tasks):
                at = rows[example, field] * units
                for column in range(0, whole, LANES):
                    slope = load(gradient, source + column, LANES)
                    store(out, at + column, LANES, load(out, at + column, LANES) + slope)
                if whole < units:
                    slope = load(gradient, source + whole, units - whole)
                    store(
                        out, at + whole, units - whole, load(out, at + whole, units - whole) + slope
                    )


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        matrix: Tensor,
        weight: Tensor,
        bias: Tensor,
        index: Tensor,
        owners: np.ndarray,
        starts: np.ndarray,
        few: np.ndarray,
    ) -> Tensor:
        dtype, units = compute_dtype(matrix), len(weight)
        blocks = weight.T.reshape(len(index), -1, units).contiguous()  # [fields, dim, units]
        dim, many = blocks.shape[1], torch.from_numpy(np.flatnonzero(~few))
        flat = gather_fields(matrix, index[many], dim, dtype).flatten(1)
        rest = blocks[many].flatten(0, 1).to(dtype)
        out = torch.addmm(bias.to(dtype), flat, rest)

        firsts, lasts = starts[owners[few]], starts[owners[few] + 1]
        ends = np.cumsum(lasts - firsts)
        rows = (array(index)[few] + (ends - lasts).astype(np.int32)[:, None]).T.copy()
        parts = [
            (field, slice(first, last), slice(end - last + first, end))
            for field, first, last, end in np.c_[np.flatnonzero(few), firsts, lasts, ends].tolist()
        ]
        vectors, products = matrix[:, :dim], torch.empty(int(ends[-1]), units)
        for field, source, target in parts:
            torch.mm(vectors[source], blocks[field], out=products[target])
        _add_rows(products.numpy(), rows, array(out))
        ctx.save_for_backward(matrix)
        ctx.plain, ctx.fused = (many, index[many], owners[~few], flat, rest), (parts, rows)
        ctx.blocks, ctx.products = blocks, products
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (matrix,), gradient, blocks = ctx.saved_tensors, gradients[0].contiguous(), ctx.blocks
        (many, index, owners, flat, rest), (parts, rows) = ctx.plain, ctx.fused
        _, dim, units = blocks.shape
        d_matrix, d_blocks = torch.zeros_like(matrix), torch.empty_like(blocks)
        d_blocks[many] = (flat.T @ gradient).view(len(many), dim, units).float()
        d_flat = (gradient @ rest.T).view(len(gradient), len(many), dim)
        scatter_fields(d_flat, index, owners, d_matrix)

        d_products = ctx.products.zero_()
        _spread_rows(array(gradient), rows, d_products.numpy())
        vectors, d_vectors = matrix[:, :dim], d_matrix[:, :dim]
        for field, source, target in parts:
            torch.mm(vectors[source].T, d_products[target], out=d_blocks[field])
            d_vectors[source].addmm_(d_products[target], blocks[field].T)
        d_bias = d_products[parts[0][2]].sum(0)  # every example is in one row of each field
        return d_matrix, d_blocks.flatten(0, 1).T, d_bias, None, None, None, None


def project_plain(matrix: Tensor, index: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`project` in PyTorch alone."""
    flat = stack_plain(matrix, index, weight.shape[1] // len(index)).flatten(1)
    return torch.nn.functional.linear(flat, weight, bias)


def project(
    matrix: Tensor,
    index: Tensor,
    owners: np.ndarray,
    starts: np.ndarray,
    weight: Tensor,
    bias: Tensor,
) -> Tensor:
    """`linear(stacked.flatten(1), weight, bias)`, for a `weight` of `[units, fields * dim]`."""
    if not use_kernels(matrix):
        return project_plain(matrix, index, weight, bias)
    (fields, batch), dim = index.shape, weight.shape[1] // len(index)
    if dim >= 8 and batch * weight.numel() >= _LEAST_WORK * fields:
        few = np.diff(starts)[owners] <= batch * _FEW[compute_dtype(matrix)]
        if few.any():
            return _Project.apply(matrix, weight, bias, index, owners, starts, few)
    return torch.nn.functional.linear(stack(matrix, index, owners, dim).flatten(1), weight, bias)
