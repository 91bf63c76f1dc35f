"""Tells ordinary eager execution from tracing and transforms. PyTorch's private API is here.

An eager call goes straight to prim. Any other goes through a custom op, which costs tens of
microseconds more, but which the compiler, export and the transforms understand. So does every call
if a release of PyTorch lacks one of the private names.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_C: Any = torch._C


def is_eager(tensors: Iterable[Any]) -> bool:
    """Whether these are plain CPU tensors or None, and nothing watches the operations on them."""
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if not (type(tensor) in _PLAIN_TYPES and tensor.is_cpu and _C._has_storage(tensor)):
                return False
        return not (
            _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or forward_ad._current_level >= 0
        )
    except AttributeError:
        return False


def resolved(tensor: Tensor) -> Tensor:
    """With its values in memory. PyTorch may leave a negation pending, and store no zeros."""
    try:
        if tensor._is_zerotensor():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    except AttributeError:
        pass
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its Python preamble for the transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)
