"""Tells ordinary eager execution from tracing and transforms. PyTorch's private API is here.

An eager call goes straight to prim. Any other goes through a custom op, which costs tens of
microseconds more, but which the compiler, export and the transforms understand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_C: Any = torch._C


def is_eager(*tensors: Any) -> bool:
    """Whether these are plain CPU tensors, and nothing is watching the operations on them."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if not (type(tensor) in _PLAIN_TYPES and tensor.is_cpu and _C._has_storage(tensor)):
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_final_backward(grad: Tensor) -> bool:
    """Whether a backward pass is eager, and its result will not be differentiated in turn."""
    return not torch.is_grad_enabled() and is_eager(grad)


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its Python preamble for the transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
