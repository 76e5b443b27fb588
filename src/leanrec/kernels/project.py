"""The first dense layer, fused with the gather so that it does less arithmetic.

A field with few distinct IDs in the batch multiplies each distinct row by its part of the layer
once, and every example adds the product it needs. The other fields take the plain product.
`matrix`, `index` and `owners` are as in `sums`; owner `o` has the rows `starts[o]:starts[o + 1]`.
"""

from typing import Any

import numpy as np
import torch
from numba import int64, prange, uint64
from torch import Tensor

from leanrec.kernels.jit import aligned, inline, serial, share, threaded
from leanrec.kernels.simd import LANES, add, load, prefetch, splat, store
from leanrec.kernels.stack import gather_fields, scatter_fields, stack, stack_plain
from leanrec.kernels.tensors import array, compute_dtype, use_kernels

_TILE = 4 * LANES  # units that are worked on together, so that their products stay in cache
_LEAST_WORK = 2_000_000  # multiplications per field below which the extra calls cost more
_FEW = {torch.float32: 0.45, torch.bfloat16: 0.06}  # distinct rows per example


@inline
def _product(left: Any, right: Any, out: Any, shape: tuple[int, int, int]) -> None:
    """`out += left @ right`, for `[rows, inner]` and `[inner, columns]`.

    Each is flat floats, where it starts there, and the step between its rows. `left` also has the
    step between its columns.
    """
    (rows, inner, columns), (factors, start, down, across) = shape, left
    for column in range(0, columns, LANES):
        count = columns - column
        for row in range(0, rows, 4):
            a = b = c = d = splat(0.0)
            at, spare = start + row * down, rows - 1 - row
            second, third, fourth = min(1, spare) * down, min(2, spare) * down, min(3, spare) * down
            for step in range(inner):
                line = load(right[0], right[1] + step * right[2] + column, count)
                a = a + splat(factors[uint64(at)]) * line
                b = b + splat(factors[uint64(at + second)]) * line
                c = c + splat(factors[uint64(at + third)]) * line
                d = d + splat(factors[uint64(at + fourth)]) * line
                at += across
            for below, sums in ((0, a), (1, b), (2, c), (3, d)):
                if below <= spare:
                    add(out[0], out[1] + (row + below) * out[2] + column, count, sums)


@inline
def _load_tile(floats: np.ndarray, at: int, count: int) -> Any:
    a, b = load(floats, at, count), load(floats, at + LANES, count - LANES)
    c = load(floats, at + 2 * LANES, count - 2 * LANES)
    return a, b, c, load(floats, at + 3 * LANES, count - 3 * LANES)


@inline
def _plus_tile(tile: Any, floats: np.ndarray, at: int) -> Any:
    a, b, c, d = _load_tile(floats, at, _TILE)
    return tile[0] + a, tile[1] + b, tile[2] + c, tile[3] + d


@inline
def _store_tile(floats: np.ndarray, at: int, count: int, tile: Any) -> None:
    for part in range(4):
        store(floats, at + part * LANES, count - part * LANES, tile[part])


@threaded
def _places(tasks: int, index: np.ndarray, runs: np.ndarray, out: np.ndarray) -> None:
    """`out[example, run]`: where its product starts in a tile.

    Each of `runs` is a field, its first row in the matrix and in the products, and its rows.
    """
    for task in prange(tasks):
        first, last = share(task, tasks, len(out))
        for block in range(first, last, _TILE):
            for run in range(len(runs)):
                rows, shift = index[runs[run, 0]], runs[run, 2] - runs[run, 1]
                for example in range(uint64(block), uint64(min(block + _TILE, last))):
                    out[example, run] = (rows[example] + shift) * _TILE


@threaded
def _forward(
    tasks: int,
    matrix: np.ndarray,
    weight: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the runs' part of the layer to `out`. `weight` is `[units, fields, dim]`."""
    (units, _, dim), width, vectors = weight.shape, matrix.shape[1], matrix.reshape(-1)
    size, tiles = (runs[-1, 2] + runs[-1, 3]) * _TILE, -(-units // _TILE)
    products = aligned(tiles * size)
    for task in prange(tasks):
        turned = aligned(dim * _TILE)
        for run in range(int64(task), len(runs), tasks):
            field, first, target, rows = runs[run]
            for tile in range(tiles):
                count, to = min(units - tile * _TILE, _TILE), tile * size + target * _TILE
                for unit in range(count):
                    for axis in range(dim):
                        turned[axis * _TILE + unit] = weight[tile * _TILE + unit, field, axis]
                products[to : to + rows * _TILE].fill(0)
                own = vectors, first * width, width, 1
                _product(own, (turned, 0, _TILE), (products, to, _TILE), (rows, dim, count))
    for task in prange(tasks):
        first, last = share(task, tasks, len(out))
        for tile in range(tiles):
            for example in range(first, last):
                to, count = example * units + tile * _TILE, units - tile * _TILE
                sums = _load_tile(out, to, count)
                for run in range(len(runs)):
                    sums = _plus_tile(sums, products, tile * size + places[example, run])
                _store_tile(out, to, count, sums)


@serial
def _own_runs(runs: np.ndarray, task: int, tasks: int) -> np.ndarray:
    """Threads take turns. Runs that share rows are neighbours, and go to one thread."""
    mine, found, turn = np.empty(len(runs), np.uint64), 0, 0
    for run in range(len(runs)):
        turn += run > 0 and runs[run, 1] != runs[run - 1, 1]
        mine[found] = run
        found += turn % tasks == task
    return mine[:found]


@threaded
def _backward(
    tasks: int,
    matrix: np.ndarray,
    weight: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    gradient: np.ndarray,
    d_matrix: np.ndarray,
    d_weight: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    """Add the runs' part of each slope."""
    (units, fields, dim), width = weight.shape, matrix.shape[1]
    slopes = aligned((runs[-1, 2] + runs[-1, 3]) * _TILE)
    for task in prange(tasks):
        mine = _own_runs(runs, int64(task), tasks)
        for column in range(0, units if len(mine) else 0, _TILE):
            count = min(units - column, _TILE)
            for run in mine:
                slopes[runs[run, 2] * _TILE : (runs[run, 2] + runs[run, 3]) * _TILE].fill(0)
            for example in range(len(places)):
                prefetch(gradient, (example + 8) * units + column)
                prefetch(gradient, (example + 8) * units + column + _TILE // 2)
                slope = _load_tile(gradient, example * units + column, count)
                for run in mine:
                    at = places[example, run]
                    _store_tile(slopes, at, _TILE, _plus_tile(slope, slopes, at))
            for run in mine:
                field, first, source, rows = runs[run]
                block, at = (column * fields + field) * dim, source * _TILE
                _product(
                    (slopes, at, 1, _TILE),
                    (matrix, first * width, width),
                    (d_weight, block, fields * dim),
                    (count, rows, dim),
                )
                _product(
                    (slopes, at, _TILE, 1),
                    (weight, block, fields * dim),
                    (d_matrix, first * width, width),
                    (rows, count, dim),
                )
                for row in range(rows if run == 0 else 0):  # every example is in one of them
                    for unit in range(count):
                        d_bias[column + unit] += slopes[at + row * _TILE + unit]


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
        dtype, blocks = compute_dtype(matrix), weight.view(len(weight), len(index), -1)
        many = torch.from_numpy(np.flatnonzero(~few))
        wide, rest = index.index_select(0, many), blocks.index_select(1, many).flatten(1).to(dtype)
        flat = gather_fields(matrix, wide, blocks.shape[2], dtype).flatten(1)
        out = torch.addmm(bias.to(dtype), flat, rest.T)

        firsts, rows = starts[owners[few]], np.diff(starts)[owners[few]]
        runs = np.stack([np.flatnonzero(few), firsts, rows.cumsum() - rows, rows], 1)
        places = np.empty((len(out), len(runs)), np.int32)
        _places(array(index), runs, places)
        ctx.plain = many, wide, owners[~few], flat, rest
        ctx.fused = array(matrix), array(blocks), runs, places
        _forward(*ctx.fused, array(out))
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (many, wide, owners, flat, rest) = gradients[0].contiguous(), ctx.plain
        d_matrix, d_blocks = (torch.zeros(part.shape) for part in ctx.fused[:2])
        (units, _, dim), d_bias = d_blocks.shape, torch.zeros(len(d_blocks))
        _backward(*ctx.fused, *map(array, (gradient, d_matrix, d_blocks, d_bias)))
        d_blocks.index_copy_(1, many, (flat.T @ gradient).float().T.view(units, len(many), dim))
        scatter_fields((gradient @ rest).view(len(flat), len(many), dim), wide, owners, d_matrix)
        return d_matrix, d_blocks.flatten(1), d_bias, None, None, None, None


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
