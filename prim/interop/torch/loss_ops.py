"""The softmax loss under autograd: as an eager function, and as custom ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc.errors import Unimplemented
from prim.desc.layout.strides import without_axis
from prim.functions.loss import Loss, LossOptions
from prim.interop.torch import bridge, eager
from prim.interop.torch.activations import log_softmax


class LossInputs(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None = None

    def given(self) -> tuple[Any, ...]:
        return (self.input, self.target) if self.weight is None else self


class LossOutputs(NamedTuple):
    loss: Tensor
    workspace: Tensor


def differentiable_loss(
    inputs: LossInputs, dim: int, options: LossOptions, is_eager: bool
) -> Tensor:
    if not is_eager:
        loss, _ = _forward_op(*inputs, dim, *options)
        return loss
    if torch.is_grad_enabled() and (inputs.input.requires_grad or inputs.target.requires_grad):
        return _apply_with_autograd(*inputs, dim, options)
    return _forward(inputs, dim, options).loss


def _new_outputs(input: Tensor, dim: int, reduction: str) -> LossOutputs:
    rows = without_axis(tuple(input.shape), dim % (input.dim() or 1))
    dtype = bridge.loss_type(input)
    workspace = input.new_empty(*rows, 2, dtype=dtype)
    return LossOutputs(workspace.new_empty(rows if reduction == "none" else ()), workspace)


def _vetted(inputs: LossInputs, dim: int, options: LossOptions) -> Loss:
    logits, labels, weight = map(bridge.array, inputs._fields, inputs)
    return Loss(logits, labels, weight, dim, options)


def _forward(inputs: LossInputs, dim: int, options: LossOptions) -> LossOutputs:
    outputs = _new_outputs(inputs.input, dim, options.reduction)
    launch = bridge.Launch((_forward, dim, options.planned()), inputs.given())
    if not launch.run_as_before((1.0, options.temperature), *outputs):
        arrays = map(bridge.array, outputs._fields, outputs)
        launch.vet_and_run(_vetted(inputs, dim, options).forward, *arrays)
    return outputs


def _backward(
    grad: Tensor, workspace: Tensor, inputs: LossInputs, dim: int, options: LossOptions
) -> Tensor:
    input, *labels_and_weights = inputs.given()
    grad = grad.contiguous()
    workspace = workspace.contiguous()
    gradient = bridge.with_huge_pages(torch.empty_like(input))
    tensors = input, workspace, *labels_and_weights, grad
    launch = bridge.Launch((_backward, dim, options.planned()), tensors)
    if not launch.run_as_before((1.0, options.temperature), gradient):
        arrays = map(bridge.array, ("workspace", "grad", "gradient"), (workspace, grad, gradient))
        launch.vet_and_run(_vetted(inputs, dim, options).backward, *arrays)
    return gradient


def _save(ctx: Any, inputs: LossInputs, workspace: Tensor, dim: int, options: LossOptions) -> None:
    ctx.save_for_backward(workspace, *inputs)
    ctx.dim = dim
    ctx.options = options


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Those of the three `LossInputs`."""
    workspace, *saved = ctx.saved_tensors
    inputs = LossInputs(*saved)
    needs_input, needs_target, *_ = ctx.needs_input_grad
    if inputs.weight is not None and ctx.needs_input_grad[2]:
        raise Unimplemented("weight: the class weights get no gradient; detach them")
    of_input = None
    if needs_input and eager.is_final_backward(grad):
        of_input = _backward(grad, workspace, inputs, ctx.dim, ctx.options)
    elif needs_input:
        of_input = _backward_op(grad, workspace, *inputs, ctx.dim, *ctx.options)
    of_target = _target_gradient(grad, inputs, ctx.dim, ctx.options) if needs_target else None
    return of_input, of_target, None


def _target_gradient(grad: Tensor, inputs: LossInputs, dim: int, options: LossOptions) -> Tensor:
    """For probabilities as targets, such as a teacher's."""
    input, target, weight = inputs
    dim %= input.dim()
    if options.reduction == "none":
        grad = grad.unsqueeze(dim)
    elif options.reduction == "mean":
        grad = grad * input.shape[dim] / input.numel()
    if weight is not None:
        grad = grad * weight.reshape(-1, *[1] * (input.dim() - dim - 1))
    factor = grad * (options.label_smoothing - 1)
    real = bridge.loss_type(input)
    if options.softcap:
        capped = torch.tanh(input.to(real) / options.softcap) * options.softcap
        input = capped.masked_fill(input.isneginf(), -torch.inf)
    log_p = log_softmax(input, dim, dtype=real, temperature=options.temperature)
    # A class that adds nothing to the loss must not put an infinity into the gradient.
    adds_nothing = log_p.isneginf() & ((target == 0) | (factor == 0))
    return (log_p.masked_fill(adds_nothing, 0) * factor).to(target.dtype)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        dim: int,
        options: LossOptions,
    ) -> Tensor:
        inputs = LossInputs(input, target, weight)
        outputs = _forward(inputs, dim, options)
        _save(ctx, inputs, outputs.workspace, dim, options)
        return outputs.loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *_gradients(ctx, grad), None, None


_apply_with_autograd = eager.applier(_CrossEntropy)


@torch.library.custom_op("prim_dnn::cross_entropy", mutates_args=(), device_types="cpu")
def _forward_op(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
    )
    loss, workspace = _forward(LossInputs(input, target, weight), dim, options)
    return loss, workspace


@torch.library.custom_op("prim_dnn::cross_entropy_backward", mutates_args=(), device_types="cpu")
def _backward_op(
    grad: Tensor,
    workspace: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
    )
    return _backward(grad, workspace, LossInputs(input, target, weight), dim, options)


@_forward_op.register_fake
def _(
    input: Tensor, target: Tensor, weight: Tensor | None, dim: int, reduction: str, *_others: Any
) -> tuple[Tensor, ...]:
    return tuple(_new_outputs(input, dim, reduction))


@_backward_op.register_fake
def _(grad: Tensor, workspace: Tensor, input: Tensor, *_others: Any) -> Tensor:
    return torch.empty_like(input)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, target, weight, dim, *options = inputs
    workspace = LossOutputs(*output).workspace
    ctx.mark_non_differentiable(workspace)
    _save(ctx, LossInputs(input, target, weight), workspace, dim, LossOptions.checked(*options))


def _differentiate_op(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return bridge.gradients_for(ctx, *_gradients(ctx, grad))


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
