"""softmax and log_softmax."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.functions.arguments import floats
from prim.functions.axes import run_along
from prim.functions.plans import Ran
from prim.functions.softmax import BackwardCall, ForwardCall
from prim.interop.torch import bridge, eager


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.softmax, for CPU tensors. A second derivative raises."""
    return _apply(input, dim, False, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As torch.nn.functional.log_softmax, for CPU tensors. A second derivative raises."""
    return _apply(input, dim, True, _stacklevel, dtype)


class _Options(NamedTuple):
    """The last arguments of both custom ops."""

    dim: int
    is_log: bool
    dtype: torch.dtype
    """That of the op's result."""

    @property
    def algorithm(self) -> str:
        return "log_softmax" if self.is_log else "softmax"


_COMMON_OPTIONS = {
    fields: _Options(*fields)
    for fields in itertools.product(
        range(-2, 4), (False, True), (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    )
}
"""Ready-made, since checking and building them would show in a small call."""


def _apply(
    input: Tensor, dim: int | None, is_log: bool, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    is_eager = eager.is_eager(input)
    options = None
    if is_eager and dtype is None and type(dim) is int:
        options = _COMMON_OPTIONS.get((dim, is_log, input.dtype))
    if options is None:
        input, options = _checked(input, dim, is_log, stacklevel + 1, dtype)
    if not is_eager:
        return _forward_op(input, *options)
    if input.requires_grad and torch.is_grad_enabled():
        return _apply_with_autograd(input, options)
    return _forward(input, options)


def _checked(
    input: Tensor, dim: int | None, is_log: bool, stacklevel: int, dtype: torch.dtype | None
) -> tuple[Tensor, _Options]:
    bridge.check_tensor("input", input, floating=dtype is None)
    if dim is None:
        warnings.warn("the implicit dimension is deprecated; pass dim", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    if dtype is not None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidArguments(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
        if not (input.is_floating_point() and dtype.itemsize > input.dtype.itemsize):
            input = input.to(dtype)  # widening needs no copy: the kernel does it
    return input, _Options(checks.integer("dim", dim), is_log, dtype or input.dtype)


def _forward(input: Tensor, options: _Options) -> Tensor:
    result = bridge.new_output(input, options.dtype)
    launch = bridge.Launch((ForwardCall, options), (input,), options.dim)
    if not launch.run_as_before(result):
        launch.vet_and_run(_run, ForwardCall, {"input": input}, result, options)
    return result


def _backward(result: Tensor, grad: Tensor, options: _Options) -> Tensor:
    if grad.shape != result.shape:
        raise InvalidArguments(f"grad: expected shape {result.shape}, got {grad.shape}")
    gradient = bridge.new_output(result, options.dtype)
    launch = bridge.Launch((BackwardCall, options), (result, grad), options.dim)
    if not launch.run_as_before(gradient):
        launch.vet_and_run(_run, BackwardCall, {"result": result, "grad": grad}, gradient, options)
    return gradient


def _run(call: Any, inputs: dict[str, Tensor], output: Tensor, options: _Options) -> Ran | None:
    arrays = [floats(name, bridge.array(name, tensor)) for name, tensor in inputs.items()]
    out = bridge.array("out", output)
    return run_along(call(options.algorithm), options.dim, arrays, out, bridge.UNSCALED)


def _save(ctx: Any, input: Tensor, result: Tensor, options: _Options) -> None:
    ctx.save_for_backward(result)
    ctx.options = options if options.dtype is input.dtype else options._replace(dtype=input.dtype)


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    (result,) = ctx.saved_tensors
    if eager.is_final_backward(grad):
        return _backward(result, grad, ctx.options)
    return _backward_op(result, grad, *ctx.options)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, options: _Options) -> Tensor:
        result = _forward(input, options)
        _save(ctx, input, result, options)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _gradient(ctx, grad), None


_apply_with_autograd = eager.applier(_Softmax)


@torch.library.custom_op("prim_dnn::softmax", mutates_args=(), device_types="cpu")
def _forward_op(input: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return _forward(input, _Options(dim, is_log, dtype))


@torch.library.custom_op("prim_dnn::softmax_backward", mutates_args=(), device_types="cpu")
def _backward_op(
    result: Tensor, grad: Tensor, dim: int, is_log: bool, dtype: torch.dtype
) -> Tensor:
    return _backward(result, grad, _Options(dim, is_log, dtype))


@_forward_op.register_fake
def _(input: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


@_backward_op.register_fake
def _(result: Tensor, grad: Tensor, dim: int, is_log: bool, dtype: torch.dtype) -> Tensor:
    return result.new_empty(result.shape, dtype=dtype)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, *options = inputs
    _save(ctx, input, output, _Options(*options))


def _differentiate_op(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(ctx, grad), *bridge.no_gradients(_Options)


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
