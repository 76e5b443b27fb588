"""PyTorch as it is when first imported, whatever the program around leanrec has set.

Gradient mode, autocast and the default device belong to a thread, so they can be set and put back.
The default type belongs to the process, and other threads may be relying on it. It is left as it
is, and a function mode gives this thread float32 in its place.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from leanrec.host.forking import after_fork, forked
from leanrec.host.torch_internals import tree_leaves, tree_map_only

_ALWAYS_FLOAT = {
    *(torch.empty, torch.zeros, torch.ones, torch.eye),
    *(torch.rand, torch.randn, torch.linspace, torch.logspace),
}
_AS_THEIR_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, torch.full, torch.arange}
_CASTS = {Tensor.double, Tensor.half, Tensor.bfloat16}
_ANY_TENSOR = torch.from_numpy(np.empty(0))


def _sets_float_type(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return argument.is_floating_point()
    return isinstance(argument, torch.dtype | np.ndarray)


class _Float32(TorchFunctionMode):
    """Gives float32 wherever PyTorch would fall back on its default type."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _ALWAYS_FLOAT and kwargs.get("dtype") is None:
            return function(*args, **kwargs | {"dtype": torch.float32})
        result = function(*args, **kwargs)
        if (
            not isinstance(result, Tensor)
            or result.dtype != torch.get_default_dtype()
            or function in _CASTS
            or any(map(_sets_float_type, tree_leaves([args, kwargs])))
        ):
            return result
        # The result may have been rounded to 16 bits, so it is worked out again and not cast.
        if function in _AS_THEIR_VALUES:
            return function(*args, **kwargs | {"dtype": torch.float32})
        if function is torch.where:
            return result.float()
        return function(*tree_map_only(Tensor, Tensor.float, args), **kwargs)


def _one_thread_if_forked() -> None:
    """This is not put back: with more, the child's own PyTorch operations would hang too."""
    if forked() and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


after_fork(_one_thread_if_forked)


@contextmanager
def usual_autograd() -> Iterator[None]:
    """Within the block, gradients are on and autocast is off."""
    _one_thread_if_forked()
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def usual_defaults() -> Iterator[None]:
    """`usual_autograd`, and new tensors are float32 on the CPU. It can decorate a function too."""
    with usual_autograd(), ExitStack() as stack:
        # A default device is a function mode or, in old programs, a default tensor type.
        if has_torch_function((_ANY_TENSOR,)) or not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        if torch.get_default_dtype() != torch.float32:
            stack.enter_context(_Float32())
        yield
