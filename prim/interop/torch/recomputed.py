"""Autograd for an op whose gradient is computed afresh from its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prim.interop.torch import bridge, eager


def differentiable(
    name: str,
    value: Callable[..., Tensor],
    gradient: Callable[..., Tensor],
    new_value: Callable[..., Tensor],
) -> Callable[..., Tensor]:
    """`value` with autograd for its first argument, as the custom op `name` if it is watched.

    `gradient` takes the incoming gradient and then the same arguments, of which the tensors come
    first. `new_value` takes those arguments too, and gives an empty result.
    """
    define: Any = torch.library.custom_op
    value_op = define(f"prim_dnn::{name}", value, mutates_args=(), device_types="cpu")
    gradient_op = define(
        f"prim_dnn::{name}_backward", gradient, mutates_args=(), device_types="cpu"
    )
    value_op.register_fake(new_value)
    gradient_op.register_fake(lambda _grad, input, *_others: input.new_empty(input.shape))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors = tensors_among(inputs)
        ctx.save_for_backward(*tensors)
        ctx.options = inputs[len(tensors) :]

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        compute = gradient if eager.is_final_backward(grad) else gradient_op
        return bridge.gradients_for(ctx, compute(grad, *ctx.saved_tensors, *ctx.options))

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            output = value(*inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(differentiate)  # type: ignore[assignment]

    value_op.register_autograd(differentiate, setup_context=save)
    apply_with_autograd = eager.applier(Function)

    def apply(*inputs: Any) -> Tensor:
        if not eager.is_eager(*tensors_among(inputs)):
            return value_op(*inputs)
        if inputs[0].requires_grad and torch.is_grad_enabled():
            return apply_with_autograd(*inputs)
        return value(*inputs)

    return apply


def tensors_among(inputs: tuple[Any, ...]) -> list[Tensor]:
    return [each for each in inputs if isinstance(each, Tensor)]
