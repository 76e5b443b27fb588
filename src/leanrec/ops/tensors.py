"""The meeting point of tensors and kernels."""

import numpy as np
import torch
from torch import Tensor

from leanrec.host import paging


def use_kernels(tensor: Tensor) -> bool:
    """Whether `tensor` goes to a Numba kernel, and not to the PyTorch form."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def array(tensor: Tensor) -> np.ndarray:
    """The tensor as a contiguous array, sharing memory if it can. bfloat16 becomes int16."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor for a kernel to fill, whatever PyTorch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def large_empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """An empty float32 tensor. NumPy asks for huge pages, which spare most TLB misses."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)


def pages(tensor: Tensor) -> bool:
    """Whether a copy of the tensor is to be paged."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and paging.applies(tensor.nbytes)


def paged_like(tensor: Tensor) -> Tensor:
    """An empty tensor like this one, which is paged if it `pages`."""
    if pages(tensor):
        return torch.from_numpy(paging.mapped(tensor.shape, np.float32))
    return tensor.new_empty(tensor.shape)  # on the meta device, `empty_like` imports for 0.4 s


def paged_copy(tensor: Tensor) -> Tensor:
    """A copy that is cut off from autograd, and paged if it `pages`."""
    copy = paged_like(tensor)
    paging.copy_into(copy, tensor.detach())
    return copy


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which dense layers will multiply `tensor`."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def padded(values: Tensor) -> Tensor:
    """`values` and a few copies of the first, so that batches of about one length have one shape.

    oneDNN compiles its product again for each new shape, which can take as long as the product.
    """
    if not use_kernels(values):
        return values
    spare = -len(values) % (1 << max(len(values).bit_length() - 6, 0))
    return torch.cat([values, values[:1].expand(spare, *values.shape[1:])]) if spare else values
