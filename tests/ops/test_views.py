"""Each kernel against its PyTorch form, values and gradients."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.kernels.train import recurring
from leanrec.ops import bags, norm, project, shrink, stack, sums

DIMS = range(1, 129)


def batch(dim, linear, examples=37):
    """Five fields, of which the second and third share their rows."""
    generator = torch.Generator().manual_seed(dim)
    starts, vocabs = np.array([0, 3, 10, 70, 71]), np.array([0, 1, 1, 2, 3])
    rows = [torch.randint(*starts[o : o + 2], (examples,), generator=generator) for o in vocabs]
    matrix = torch.randn(71, dim + linear, generator=generator, requires_grad=True)
    return matrix, torch.stack(rows).int(), vocabs, starts


def assert_same(fast, plain, inputs, tolerance=1e-4):
    fast, plain = ((out,) if torch.is_tensor(out) else out for out in (fast, plain))
    pushes = [torch.randn(out.shape, generator=torch.Generator().manual_seed(1)) for out in plain]
    got, wanted = (
        [*outs, *torch.autograd.grad([out.float() for out in outs], inputs, pushes)]
        for outs in (fast, plain)
    )
    for one, other in zip(got, wanted, strict=True):
        assert_close(one.float(), other, rtol=0, atol=tolerance * (1 + other.abs().max().item()))


@pytest.mark.parametrize("linear", [0, 1])
def test_sums(linear):
    for dim in [0, *DIMS] if linear else DIMS:
        matrix, index, vocabs, starts = batch(dim, linear, examples=150)
        assert_same(
            sums.sums(matrix, index, vocabs, starts, dim),
            sums.sums_torch(matrix, index, dim),
            matrix,
        )


def test_pairwise_is_the_sum_over_pairs():
    matrix, index, vocabs, starts = batch(5, 1)
    vectors = matrix[index][..., :5]
    pairs = sum((vectors[i] * vectors[j]).sum(1) for i in range(5) for j in range(i))
    assert_close(sums.sums(matrix, index, vocabs, starts, 5), (matrix[index][..., 5].sum(0), pairs))


@pytest.mark.parametrize("linear", [0, 1])
def test_stack(linear):
    for dim in DIMS:
        matrix, index, vocabs, _ = batch(dim, linear)
        plain = stack.stack_torch(matrix, index, dim)
        assert_same(stack.stack(matrix, index, vocabs, dim), plain, matrix)


def test_stack_writes_bfloat16_as_pytorch_rounds_it():
    for dim in DIMS:
        matrix, index, vocabs, _ = batch(dim, 1)
        with torch.autocast("cpu", torch.bfloat16):
            fast = stack.stack(matrix, index, vocabs, dim)
        plain = stack.stack_torch(matrix, index, dim)
        assert torch.equal(fast, plain.bfloat16())
        assert_same(fast, plain, matrix, tolerance=0.01)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("share", [0.3, 5])
def test_project(monkeypatch, half, share):
    monkeypatch.setattr(recurring, "_LEAST_WORK", 0)
    monkeypatch.setattr(recurring, "_FEW", (share, share))
    for dim in DIMS:
        matrix, index, vocabs, starts = batch(dim, 1)
        layer = torch.nn.Linear(5 * dim, 1 + dim * 7 % 150)
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            fast = project.project(matrix, index, vocabs, starts, layer.weight, layer.bias)
        assert ("_Project" in fast.grad_fn.name()) == (dim >= 8)
        plain = project.project_torch(matrix, index, layer.weight, layer.bias)
        assert_same(fast, plain, [matrix, *layer.parameters()], 0.02 if half else 1e-4)


def test_bags():
    offsets = torch.tensor([0, 0, 1, 6, 6, 37])
    for dim in DIMS:
        matrix, index, _, _ = batch(dim, 0)
        fast = bags.pool(matrix, index[3], offsets)
        assert not fast[[0, 3]].any()
        assert_same(fast, bags.pool_torch(matrix, index[3], offsets), matrix)
        inputs = matrix, index[3], offsets, torch.linspace(-1, 2, 37, requires_grad=True)
        assert_same(bags.pool(*inputs), bags.pool_torch(*inputs), inputs[::3])
        inputs = matrix, index, torch.randn(5, dim, requires_grad=True)
        assert_same(bags.dots(*inputs), bags.dots_torch(*inputs), inputs[::2])


def test_take():
    matrix, index, _, _ = batch(19, 0)
    assert_same(bags.take(matrix, index[1].long()), matrix[index[1]], matrix)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_norm_mish(dtype, tolerance):
    for width in DIMS:
        torch.manual_seed(width)
        inputs = [
            (torch.randn(shape) * 9 + 4).requires_grad_() for shape in ((21, width), width, width)
        ]
        shares = torch.rand(21).softmax(0)
        fast, plain = (
            f(inputs[0].to(dtype), shares, *inputs[1:])
            for f in (norm.norm_mish, norm.norm_mish_torch)
        )
        assert_close(fast[1], plain[1], rtol=1e-4, atol=1e-4)
        assert_same(fast[0], plain[0].float(), inputs, tolerance)
        assert_same(
            norm.mish(inputs[0].to(dtype)),
            torch.nn.functional.mish(inputs[0]),
            inputs[0],
            tolerance,
        )


def test_shrink():
    for dim in DIMS:
        torch.manual_seed(dim)
        inputs = [
            torch.randn(shape, requires_grad=True)
            for shape in ((7, dim), (7, dim) if dim % 2 else (1, dim))
        ]
        offset = torch.tensor(-0.5)
        assert_same(shrink.shrink(*inputs, offset), shrink.shrink_torch(*inputs, offset), inputs)
