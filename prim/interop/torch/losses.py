"""cross_entropy, and the loss of a causal language model."""

import warnings
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.loss import REDUCTIONS
from prim.functions.loss import LossCall
from prim.interop.torch.activations import log_softmax
from prim.interop.torch.bridge import array, check_tensor, loss_type, output, torch_threads


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As torch.nn.functional.cross_entropy, but f32 for 16-bit logits, and 0 for an empty mean."""
    if size_average is not None or reduce is not None:
        warnings.warn("size_average and reduce are deprecated; pass reduction", stacklevel=2)
        reduction = "mean" if size_average is None or size_average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
    check_loss_tensors(input, target, weight, "weight")
    if input.dim() == 1 and target.numel() == 1 and not target.is_floating_point():
        target = target.reshape(())
    options = checked_options(reduction, ignore_index, label_smoothing)
    return _forward(input, target, weight, 1 if input.dim() > 1 else 0, *options)[0]


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_model_arguments: Any,
) -> Tensor:
    """The next-token loss: set it as a Hugging Face model's `loss_function`.

    The labels are shifted, unless `shift_labels` gives them so; the logits are never copied.
    With `num_items_in_batch` the sum is divided by that count instead of by the labels'.
    """
    reduction = "mean" if num_items_in_batch is None else "sum"
    options = checked_options(reduction, ignore_index, 0.0)
    if shift_labels is None:
        check_tensor("labels", labels, floating=False)
        assert labels is not None
        labels = labels if labels.is_floating_point() else labels.long()  # to hold ignore_index
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    check_loss_tensors(logits, shift_labels, None, "")
    if vocab_size not in (None, logits.shape[-1]):
        raise InvalidArguments(f"vocab_size: expected {logits.shape[-1]}, got {vocab_size}")
    if shift_labels.numel() == logits.shape[:-1].numel():
        shift_labels = shift_labels.reshape(logits.shape[:-1])
    loss = _forward(logits, shift_labels, None, logits.dim() - 1, *options)[0]
    if num_items_in_batch is None:
        return loss
    count = torch.as_tensor(num_items_in_batch)
    return loss / count.where(count != 0, 1)


def checked_options(reduction: Any, ignore_index: Any, smoothing: Any) -> tuple[str, int, float]:
    return (
        checks.choice("reduction", reduction, REDUCTIONS),
        checks.integer("ignore_index", ignore_index),
        checks.real("label_smoothing", smoothing),
    )


def check_loss_tensors(input: Tensor, target: Tensor, weight: Tensor | None, name: str) -> None:
    check_tensor("input", input)
    check_tensor("target", target, floating=False)
    if weight is not None:
        check_tensor(name, weight)
        if weight.requires_grad and torch.is_grad_enabled():
            raise InvalidArguments(f"{name}: the class weights get no gradient; detach them")


def _call(
    input: Tensor, target: Tensor, weight: Tensor | None, dim: int, *options: Any
) -> LossCall:
    tensors = array("input", input), array("target", target)
    return LossCall(*tensors, dim, array("weight", weight), *options)


def _new_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, dim: int, reduction: str, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = (*input.shape[:dim], *input.shape[dim + 1 :])
    dtype = loss_type(input)
    loss = input.new_empty(rows if reduction == "none" else (), dtype=dtype)
    return loss, input.new_empty((*rows, 2), dtype=dtype)


@torch.library.custom_op("prim_dnn::cross_entropy", mutates_args=(), device_types="cpu")
def _forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    call = _call(input, target, weight, dim, reduction, ignore_index, label_smoothing)
    loss, workspace = _new_loss(input, target, weight, dim, reduction)
    with torch_threads():
        output(loss)[...] = call.forward(output(workspace))
    return loss, workspace


@torch.library.custom_op("prim_dnn::cross_entropy_backward", mutates_args=(), device_types="cpu")
def _backward(
    grad: Tensor,
    workspace: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    call = _call(input, target, weight, dim, reduction, ignore_index, label_smoothing)
    gradient = torch.empty_like(input)
    saved = array("workspace", workspace.contiguous())
    with torch_threads():
        call.backward(saved, array("grad", grad.contiguous()), output(gradient))
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[:3])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    (for_input, for_target, *_rest) = ctx.needs_input_grad
    return (
        _backward(grad, *saved, *ctx.options) if for_input else None,
        _target_gradient(grad, *saved[1:], *ctx.options) if for_target else None,
        *[None] * 5,
    )


def _target_gradient(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, dim: int, *options: Any
) -> Tensor:
    """For probabilities as targets, such as a teacher's."""
    reduction, _, smoothing = options
    if reduction == "none":
        grad = grad.unsqueeze(dim)
    elif reduction == "mean":
        grad = grad * input.shape[dim] / input.numel()
    if weight is not None:
        grad = grad * weight.reshape(-1, *[1] * (input.dim() - dim - 1))
    log_p = log_softmax(input, dim, dtype=loss_type(input))
    return (log_p * (grad * (smoothing - 1))).to(target.dtype)


_forward.register_fake(_new_loss)
_backward.register_fake(lambda grad, workspace, input, *_: torch.empty_like(input))
_forward.register_autograd(_differentiate, setup_context=_save)
