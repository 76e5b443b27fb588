"""Every use of PyTorch's private interface. Check this file first against a new release."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def onednn_has_bfloat16() -> bool:
    """Whether oneDNN multiplies bfloat16 here. PyTorch for Apple's processors has no oneDNN."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fused_adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    moments: list[list[Tensor]],
    steps: Tensor,
    rate: float,
    decay: float,
) -> None:
    """One step of AdamW, in place. `moments` has the first moments and then the second."""
    torch._fused_adamw_(
        weights,
        gradients,
        moments[0],
        moments[1],
        [],
        [steps] * len(weights),
        lr=rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=decay,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def share_forward_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very hooks of `source`, so that their handles still remove them."""
    for name in _FORWARD_HOOKS:
        setattr(target, name, getattr(source, name))


def hide_children(view: nn.Module, names: Collection[str]) -> None:
    """Take children out of a shallow copy of a module, and leave them in the original."""
    view._modules = {name: child for name, child in view._modules.items() if name not in names}


class FixedTypes(nn.Module):
    """A module whose tensors follow `.to()` to another device, but never to another type."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)


class CustomState(nn.Module):
    """A module whose entry in a `state_dict` is one tensor, called `state_name`, that it makes."""

    state_name: str

    def state_tensor(self) -> Tensor:
        raise NotImplementedError

    def load_state_tensor(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + self.state_name] = self.state_tensor()

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if (key := prefix + self.state_name) in state:
            self.load_state_tensor(state[key])
        else:
            missing.append(key)
