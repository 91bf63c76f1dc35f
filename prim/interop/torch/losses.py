"""cross_entropy, and the loss of a causal language model."""

import functools
import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops.labels import warn_if_nothing_to_ignore
from prim.desc.ops.softmax import checked_temperature
from prim.functions.loss import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD
from prim.interop.torch.activations import _softmax
from prim.interop.torch.bridge import Run, check_tensor, loss_type
from prim.interop.torch.operator import Arguments, Operator

_CHECKS = {**CROSS_ENTROPY.options, "temperature": checked_temperature}


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """As torch.nn.functional.cross_entropy, but f32 for 16-bit logits, and 0 for an empty mean.

    The keywords are `prim.cross_entropy`'s. Bad arguments raise InvalidArguments.
    """
    if size_average is not None or reduce is not None:
        warnings.warn("size_average and reduce are deprecated; pass reduction", stacklevel=2)
        reduction = "mean" if size_average is None or size_average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
    options = checked_options(
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
    )
    check_loss_tensors(input, target, weight, "weight")
    if target.is_floating_point() and not torch.compiler.is_compiling():
        warn_if_nothing_to_ignore(options["ignore_index"], stacklevel=2)
    dim = 1 if input.dim() > 1 else 0
    if dim == 0 and target.numel() == 1 and not target.is_floating_point():
        target = target.reshape(())
    loss, _ = _cross_entropy(input=input, target=target, weight=weight, dim=dim, **options)
    return loss


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    **_model_arguments: Any,
) -> Tensor:
    """The next-token loss: set it as a Hugging Face model's `loss_function`.

    The labels are shifted, unless `shift_labels` gives them so; the logits are never copied.
    With `num_items_in_batch` the sum is divided by that count instead of by the labels'.
    The keywords are `prim.cross_entropy`'s. Bad arguments raise InvalidArguments.
    """
    reduction = "mean" if num_items_in_batch is None else "sum"
    options = checked_options(
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=0.0,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
    )
    if shift_labels is None:
        shift_labels = next_tokens(labels, ignore_index)
    check_loss_tensors(logits, shift_labels, None, "")
    if vocab_size not in (None, logits.shape[-1]):
        raise InvalidArguments(f"vocab_size: expected {logits.shape[-1]}, got {vocab_size}")
    if shift_labels.numel() == math.prod(logits.shape[:-1]):
        shift_labels = shift_labels.reshape(logits.shape[:-1])
    dim = logits.dim() - 1
    loss, _ = _cross_entropy(input=logits, target=shift_labels, weight=None, dim=dim, **options)
    return per_item(loss, num_items_in_batch)


def next_tokens(labels: Any, ignore_index: int) -> Tensor:
    """Each position's label is the next one's; the last is ignored."""
    check_tensor("labels", labels, floating=False)
    labels = labels if labels.is_floating_point() else labels.long()  # to hold ignore_index
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def per_item(loss: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """With a count, the loss is a sum over one part of a larger batch."""
    if num_items_in_batch is None:
        return loss
    count = torch.as_tensor(num_items_in_batch)
    return loss / count.where(count != 0, 1)


def check_loss_tensors(input: Tensor, target: Tensor, weight: Tensor | None, name: str) -> None:
    """`name` is what the class weights are called."""
    check_tensor("input", input)
    check_tensor("target", target, floating=False)
    if weight is not None:
        check_tensor(name, weight)
        if weight.requires_grad and torch.is_grad_enabled():
            raise InvalidArguments(f"{name}: the class weights get no gradient; detach them")


def checked_options(**options: Any) -> Arguments:
    return {name: _CHECKS[name](value) for name, value in options.items()}


@Operator
def _cross_entropy(
    run: Run,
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
    return run(CROSS_ENTROPY, _renamed(locals()))


@functools.partial(Operator, forward=_cross_entropy)
def _cross_entropy_backward(run: Run, grad: Tensor, workspace: Tensor, **arguments: Any) -> Tensor:
    arguments.update(workspace=workspace.contiguous(), grad=grad.contiguous())
    return run(CROSS_ENTROPY_BACKWARD, _renamed(arguments), keeps_order=True)


def _renamed(arguments: Arguments) -> Arguments:
    """With the names of the loss's signatures beside PyTorch's."""
    logits, labels, axis = arguments["input"], arguments["target"], arguments["dim"]
    return dict(arguments, logits=logits, labels=labels, axis=axis, loss_weight=1.0)


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    if "weight" in needed:
        raise Unimplemented("weight: the class weights get no gradient; detach them")
    return {
        "input": _cross_entropy_backward(grad=grad, **saved) if "input" in needed else None,
        "target": _target_gradient(saved, grad) if "target" in needed else None,
    }


def _target_gradient(saved: Arguments, grad: Tensor) -> Tensor:
    """For probabilities as targets, such as a teacher's."""
    input = saved["input"]
    target = saved["target"]
    dim = saved["dim"] % input.dim()
    if saved["reduction"] == "none":
        grad = grad.unsqueeze(dim)
    elif saved["reduction"] == "mean":
        grad = grad * input.shape[dim] / input.numel()
    if saved["weight"] is not None:
        grad = grad * saved["weight"].reshape(-1, *[1] * (input.dim() - dim - 1))
    factor = grad * (saved["label_smoothing"] - 1)
    real = loss_type(input)
    if saved["softcap"] is not None:
        capped = torch.tanh(input.to(real) / saved["softcap"]) * saved["softcap"]
        input = capped.masked_fill(input.isneginf(), -torch.inf)
    unmasked = {"causal": False, "masked_rows": "nan", "mask": None}
    temperature = saved["temperature"]
    log_p = _softmax(
        input=input, dim=dim, is_log=True, dtype=real, temperature=temperature, **unmasked
    )
    # A class that adds nothing to the loss must not put an infinity into the gradient.
    adds_nothing = log_p.isneginf() & ((target == 0) | (factor == 0))
    return (log_p.masked_fill(adds_nothing, 0) * factor).to(target.dtype)


_cross_entropy.differentiate(
    _gradients, lambda arguments, _, workspace: arguments | {"workspace": workspace}
)
