"""softmax and log_softmax."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.softmax import checked_causal, checked_masked_rows, checked_temperature
from prim.functions.arguments import floats, numbers
from prim.functions.plans import Ran
from prim.functions.softmax import BackwardCall, ForwardCall, run_backward, run_forward
from prim.interop.torch import bridge, eager


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    masked_rows: str = "nan",
) -> Tensor:
    """As torch.nn.functional.softmax, for CPU tensors. The keywords are `prim.softmax`'s.

    A float mask gets its gradient. Bad arguments raise InvalidArguments, and a second derivative
    raises too.
    """
    return _apply(input, dim, False, _stacklevel, dtype, temperature, mask, causal, masked_rows)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    masked_rows: str = "nan",
) -> Tensor:
    """As torch.nn.functional.log_softmax, with the keywords of this module's `softmax`."""
    return _apply(input, dim, True, _stacklevel, dtype, temperature, mask, causal, masked_rows)


class _Options(NamedTuple):
    """What a plan depends on, beside the tensors."""

    dim: int
    is_log: bool
    dtype: torch.dtype
    """That of the op's result."""
    causal: bool = False
    masked_rows: str = "nan"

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
    input: Tensor,
    dim: int | None,
    is_log: bool,
    stacklevel: int,
    dtype: torch.dtype | None,
    temperature: float,
    mask: Tensor | None,
    causal: bool,
    masked_rows: str,
) -> Tensor:
    is_eager = eager.is_eager(input) if mask is None else eager.is_eager(input, mask)
    options = None
    if is_eager and dtype is None and type(dim) is int:
        options = _COMMON_OPTIONS.get((dim, is_log, input.dtype))
    if options is None:
        input, options = _checked(input, dim, is_log, stacklevel + 1, dtype)
    if causal is not False or type(masked_rows) is not str or masked_rows != "nan":
        masking = checked_causal(causal), checked_masked_rows(masked_rows)
        options = _Options(options.dim, is_log, options.dtype, *masking)
    if type(temperature) is not float or temperature != 1.0:
        temperature = checked_temperature(temperature)
    if not is_eager:
        if mask is not None:
            bridge.check_tensor("mask", mask, floating=False)
        return _forward_op(input, *options, temperature, mask)
    requires_grad = input.requires_grad or (mask is not None and mask.requires_grad)
    if requires_grad and torch.is_grad_enabled():
        return _apply_with_autograd(input, mask, options, temperature)
    return _forward(input, mask, options, temperature)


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


def _forward(input: Tensor, mask: Tensor | None, options: _Options, temperature: float) -> Tensor:
    result = bridge.new_output(input, options.dtype)
    inputs = (input,) if mask is None else (input, mask)
    launch = bridge.Launch((ForwardCall, options), inputs, options.dim)
    if not launch.run_as_before((temperature,), result):
        call = ForwardCall(options.algorithm, options.causal, options.masked_rows)
        tensors = _Tensors({"input": input}, mask, result)
        launch.vet_and_run(tensors.run, run_forward, call, options.dim, temperature)
    return result


def _backward(
    result: Tensor, grad: Tensor, mask: Tensor | None, options: _Options, temperature: float
) -> Tensor:
    gradient = bridge.new_output(result, options.dtype)
    inputs = (result, grad) if mask is None else (result, grad, mask)
    launch = bridge.Launch((BackwardCall, options), inputs, options.dim)
    if not launch.run_as_before((temperature,), gradient):
        call = BackwardCall(options.algorithm, options.causal)
        tensors = _Tensors({"result": result, "grad": grad}, mask, gradient)
        launch.vet_and_run(tensors.run, run_backward, call, options.dim, temperature)
    return gradient


class _Tensors(NamedTuple):
    data: dict[str, Tensor]
    mask: Tensor | None
    output: Tensor

    def run(self, run_on_arrays: Any, call: Any, dim: int, temperature: float) -> Ran | None:
        arrays = [floats(name, bridge.array(name, tensor)) for name, tensor in self.data.items()]
        if self.mask is not None:
            arrays.append(numbers("mask", bridge.array("mask", self.mask)))
        return run_on_arrays(call, dim, arrays, bridge.array("out", self.output), temperature)


def _save(
    ctx: Any,
    input: Tensor,
    mask: Tensor | None,
    result: Tensor,
    options: _Options,
    temperature: float,
) -> None:
    ctx.save_for_backward(result, mask)
    ctx.options = options if options.dtype is input.dtype else options._replace(dtype=input.dtype)
    ctx.temperature = temperature


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """Those of the input and of the mask."""
    result, mask = ctx.saved_tensors
    backward = _backward if eager.is_final_backward(grad) else _backward_through_op
    if mask is None or not mask.requires_grad:
        return backward(result, grad, mask, ctx.options, ctx.temperature), None
    of_z = backward(result, grad, mask, ctx.options._replace(dtype=bridge.loss_type(result)), 1.0)
    of_input = (of_z / ctx.temperature).to(ctx.options.dtype)
    of_mask = of_z.sum_to_size(mask.shape).to(mask.dtype)
    return of_input, of_mask


def _backward_through_op(
    result: Tensor, grad: Tensor, mask: Tensor | None, options: _Options, temperature: float
) -> Tensor:
    dim, is_log, dtype, causal, _ = options
    return _backward_op(result, grad, dim, is_log, dtype, causal, temperature, mask)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Tensor | None, options: _Options, temperature: float
    ) -> Tensor:
        result = _forward(input, mask, options, temperature)
        _save(ctx, input, mask, result, options, temperature)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *_gradients(ctx, grad), None, None


_apply_with_autograd = eager.applier(_Softmax)


@torch.library.custom_op("prim_dnn::softmax", mutates_args=(), device_types="cpu")
def _forward_op(
    input: Tensor,
    dim: int,
    is_log: bool,
    dtype: torch.dtype,
    causal: bool = False,
    masked_rows: str = "nan",
    temperature: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    return _forward(input, mask, _Options(dim, is_log, dtype, causal, masked_rows), temperature)


@torch.library.custom_op("prim_dnn::softmax_backward", mutates_args=(), device_types="cpu")
def _backward_op(
    result: Tensor,
    grad: Tensor,
    dim: int,
    is_log: bool,
    dtype: torch.dtype,
    causal: bool = False,
    temperature: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    return _backward(result, grad, mask, _Options(dim, is_log, dtype, causal), temperature)


@_forward_op.register_fake
def _(input: Tensor, dim: int, is_log: bool, dtype: torch.dtype, *_others: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


@_backward_op.register_fake
def _(
    result: Tensor, grad: Tensor, dim: int, is_log: bool, dtype: torch.dtype, *_others: Any
) -> Tensor:
    return result.new_empty(result.shape, dtype=dtype)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, *options, temperature, mask = inputs
    _save(ctx, input, mask, output, _Options(*options), temperature)


def _differentiate_op(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_input, of_mask = _gradients(ctx, grad)
    return bridge.gradients_for(ctx, of_input, *bridge.no_gradients(_Options), None, of_mask)


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
