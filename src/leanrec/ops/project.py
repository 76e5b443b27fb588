"""The first dense layer, fused with the gather so that it does less arithmetic.

`recurring` takes the fields with few distinct IDs in the batch, and the others take the plain
product. `matrix`, `index`, `vocabs` and `starts` are as in `sums`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels.train import recurring
from leanrec.ops.stack import gather_fields, scatter_fields, stack, stack_torch
from leanrec.ops.tensors import array, compute_dtype, empty, use_kernels


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        matrix: Tensor,
        weight: Tensor,
        bias: Tensor,
        index: Tensor,
        vocabs: np.ndarray,
        runs: np.ndarray,
        others: np.ndarray,
    ) -> Tensor:
        dtype, blocks = compute_dtype(matrix), weight.view(len(weight), len(index), -1)
        many, places = torch.from_numpy(others), np.empty((index.shape[1], len(runs)), np.int32)
        wide, rest = index.index_select(0, many), blocks.index_select(1, many).flatten(1).to(dtype)
        flat = gather_fields(matrix, wide, blocks.shape[2], dtype).flatten(1)
        ctx.plain = many, wide, vocabs[others], flat, rest
        ctx.few, out = (
            (array(matrix), array(blocks), runs, places),
            flat.new_empty(len(flat), len(bias)),
        )
        recurring.forward(*ctx.few, array(index), array(bias), array(out))
        return out.addmm_(flat, rest.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (many, wide, vocabs, flat, rest) = gradients[0].contiguous(), ctx.plain
        matrix_grad, blocks_grad = empty(*ctx.few[0].shape).zero_(), empty(*ctx.few[1].shape)
        recurring_grads = recurring.backward(ctx.few, array(gradient), blocks_grad.numpy())
        (units, _, dim), vectors = blocks_grad.shape, matrix_grad.numpy()
        for _, first, source, rows in ctx.few[2].tolist():
            vectors[first : first + rows, :dim] += recurring_grads[source : source + rows, :dim]
        blocks_grad.index_copy_(1, many, (flat.T @ gradient).float().T.view(units, len(many), dim))
        scatter_fields((gradient @ rest).view(len(flat), len(many), dim), wide, vocabs, matrix_grad)
        bias_grad = gradient.sum(0, dtype=torch.float32)
        return matrix_grad, blocks_grad.flatten(1), bias_grad, None, None, None, None


def project_torch(matrix: Tensor, index: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`project` in PyTorch alone."""
    flat = stack_torch(matrix, index, weight.shape[1] // len(index)).flatten(1)
    return torch.nn.functional.linear(flat, weight, bias)


def project(
    matrix: Tensor,
    index: Tensor,
    vocabs: np.ndarray,
    starts: np.ndarray,
    weight: Tensor,
    bias: Tensor,
) -> Tensor:
    """`linear(stacked.flatten(1), weight, bias)`, for a `weight` of `[units, fields * dim]`."""
    if not use_kernels(matrix):
        return project_torch(matrix, index, weight, bias)
    dim, half = weight.shape[1] // len(index), compute_dtype(matrix) == torch.bfloat16
    runs, many = recurring.split(vocabs, starts, index.shape[1], len(weight), dim, half)
    if len(runs):
        return _Project.apply(matrix, weight, bias, index, vocabs, runs, many)
    return torch.nn.functional.linear(stack(matrix, index, vocabs, dim).flatten(1), weight, bias)
