"""cross_entropy, and the loss of a causal language model."""

import warnings
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments
from prim.desc.ops.labels import DEFAULT_IGNORE_INDEX, warn_if_nothing_to_ignore
from prim.functions.loss import LossOptions
from prim.interop.torch import eager
from prim.interop.torch.bridge import check_tensor
from prim.interop.torch.loss_ops import LossInputs, differentiable_loss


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
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
    )
    is_eager = eager.is_eager(*LossInputs(input, target, weight).given())
    if not (is_eager and weight is None and input.is_floating_point()):
        check_loss_tensors(input, target, weight, "weight")
    if options.ignore_index != DEFAULT_IGNORE_INDEX and target.is_floating_point() and is_eager:
        warn_if_nothing_to_ignore(options.ignore_index, stacklevel=2)
    dim = 1 if input.dim() > 1 else 0
    if dim == 0 and target.numel() == 1 and not target.is_floating_point():
        target = target.reshape(())
    return differentiable_loss(LossInputs(input, target, weight), dim, options, is_eager)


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
    options = LossOptions.checked(reduction, ignore_index, 0.0, softcap, temperature, z_loss)
    if shift_labels is None:
        shift_labels = next_tokens(labels, ignore_index)
    check_loss_tensors(logits, shift_labels, None, "")
    if vocab_size not in (None, logits.shape[-1]):
        raise InvalidArguments(f"vocab_size: expected {logits.shape[-1]}, got {vocab_size}")
    if shift_labels.numel() == logits.shape[:-1].numel():
        shift_labels = shift_labels.reshape(logits.shape[:-1])
    is_eager = eager.is_eager(logits, shift_labels)
    loss = differentiable_loss(
        LossInputs(logits, shift_labels), logits.dim() - 1, options, is_eager
    )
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
