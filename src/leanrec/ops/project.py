"""The first dense layer, fused with the gather so that it does less arithmetic.

`recurring` takes the fields with few distinct IDs in the batch, and the others take an ordinary
product. `matrix`, `index`, `vocabs` and `starts` are as in `kernels.forward.sums`.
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
        dtype = compute_dtype(matrix)
        blocks = weight.view(len(weight), len(index), -1)
        many = torch.from_numpy(others)
        places = np.empty((index.shape[1], len(runs)), np.int32)
        wide = index.index_select(0, many)
        rest = blocks.index_select(1, many).flatten(1).to(dtype)
        flat = gather_fields(matrix, wide, blocks.shape[2], dtype).flatten(1)
        ctx.many = many, wide, vocabs[others], flat, rest
        ctx.few = recurring.Operands(array(matrix), array(blocks), runs, places)
        out = flat.new_empty(len(flat), len(bias))
        recurring.forward(ctx.few, array(index), array(bias), array(out))
        return out.addmm_(flat, rest.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0].contiguous()
        many, wide, vocabs, flat, rest = ctx.many
        matrix_grad = empty(*ctx.few.matrix.shape).zero_()
        blocks_grad = empty(*ctx.few.weight.shape)
        recurring_grads = recurring.backward(ctx.few, array(gradient), blocks_grad.numpy())
        units, _, dim = blocks_grad.shape
        vectors = matrix_grad.numpy()
        for _, first, source, rows in ctx.few.runs.tolist():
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
    dim = weight.shape[1] // len(index)
    half = compute_dtype(matrix) == torch.bfloat16
    runs, many = recurring.split(vocabs, starts, index.shape[1], len(weight), dim, half)
    if len(runs):
        return _Project.apply(matrix, weight, bias, index, vocabs, runs, many)
    return torch.nn.functional.linear(stack(matrix, index, vocabs, dim).flatten(1), weight, bias)
