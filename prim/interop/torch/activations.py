"""softmax and log_softmax."""

import warnings
from typing import Any

import torch
from torch import Tensor

import prim
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.interop.torch.bridge import array, check_tensor, output, torch_threads


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.softmax."""
    return _apply(input, dim, False, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.log_softmax."""
    return _apply(input, dim, True, _stacklevel, dtype)


def _apply(
    input: Tensor, dim: int | None, is_log: bool, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    check_tensor("input", input, floating=dtype is None)
    if dim is None:
        warnings.warn("the implicit dimension is deprecated; pass dim", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    dim = checks.integer("dim", dim)
    dtype = dtype or input.dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidArguments(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
    if not (input.is_floating_point() and dtype.itemsize > input.dtype.itemsize):
        input = input.to(dtype)  # widening needs no copy: the kernel does it
    return _forward(input, dim, is_log, dtype)


def _new_result(input: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(input, dtype=dtype)


def _new_gradient(
    result: Tensor, grad: Tensor, dim: int, is_log: bool, dtype: torch.dtype
) -> Tensor:
    return torch.empty_like(result, dtype=dtype)


@torch.library.custom_op("prim_dnn::softmax", mutates_args=(), device_types="cpu")
def _forward(input: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    result = _new_result(input, dim, is_log, dtype)
    function = prim.log_softmax if is_log else prim.softmax
    with torch_threads():
        function(array("input", input), dim, out=output(result))
    return result


@torch.library.custom_op("prim_dnn::softmax_backward", mutates_args=(), device_types="cpu")
def _backward(result: Tensor, grad: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    gradient = _new_gradient(result, grad, dim, is_log, dtype)
    inputs = (array("result", result), array("grad", grad))
    algorithm = "log_" * is_log + "softmax"
    with torch_threads():
        prim.softmax_backward(*inputs, dim, algorithm=algorithm, out=output(gradient))
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[1], inputs[2], inputs[0].dtype


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, grad, *ctx.options), None, None, None


_forward.register_fake(_new_result)
_backward.register_fake(_new_gradient)
_forward.register_autograd(_differentiate, setup_context=_save)
