"""cross_entropy, and the loss of a causal language model."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops import labels as label_checks
from prim.desc.ops.softmax import checked_temperature
from prim.functions.loss import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD
from prim.interop.torch import formulas
from prim.interop.torch.activations import _softmax
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.operator import Arguments, operator

LOSS_NUMBERS = "float? softcap=None, float temperature=1., float z_loss=0."
"""How the losses' schemas end."""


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
    arguments = checked_options(
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
    )
    check_loss_tensors(input, target, weight, "weight")
    if target.is_floating_point() and not torch.compiler.is_compiling():
        label_checks.warn_if_nothing_to_ignore(arguments["ignore_index"], stacklevel=2)
    dim = 1 if input.dim() > 1 else 0
    if dim == 0 and target.numel() == 1 and not target.is_floating_point():
        target = target.reshape(())
    arguments.update(logits=input, labels=target, weight=weight, axis=dim)
    loss, _ = _cross_entropy.apply(arguments)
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
    arguments = checked_options(
        reduction="mean" if num_items_in_batch is None else "sum",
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
    arguments.update(logits=logits, labels=shift_labels, weight=None, axis=logits.dim() - 1)
    loss, _ = _cross_entropy.apply(arguments)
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


def checked_options(
    *,
    reduction: Any,
    ignore_index: Any,
    label_smoothing: Any,
    softcap: Any,
    temperature: Any,
    z_loss: Any,
) -> Arguments:
    return {
        "reduction": label_checks.checked_reduction(reduction),
        "ignore_index": label_checks.checked_ignore_index(ignore_index),
        "label_smoothing": label_checks.checked_label_smoothing(label_smoothing),
        "softcap": label_checks.checked_softcap(softcap),
        "temperature": checked_temperature(temperature),
        "z_loss": label_checks.checked_z_loss(z_loss),
    }


@operator(
    "Tensor input, Tensor target, Tensor? weight, SymInt dim, str reduction, "
    f"SymInt ignore_index, float label_smoothing, {LOSS_NUMBERS}",
    returns="(Tensor, Tensor)",
    formula=formulas.cross_entropy,
    input="logits",
    target="labels",
    dim="axis",
)
def _cross_entropy(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The loss, and the workspace."""
    arguments["loss_weight"] = 1.0
    return run(CROSS_ENTROPY, arguments)


@operator(
    f"Tensor grad, Tensor workspace, {_cross_entropy.parameters}",
    formula=_cross_entropy.gradient_formula("logits"),
    **_cross_entropy.renames,
)
def _cross_entropy_backward(run: Run, arguments: Arguments) -> Tensor:
    given = arguments | {"workspace": arguments["workspace"].contiguous(), "loss_weight": 1.0}
    return run(CROSS_ENTROPY_BACKWARD, given, keeps_order=True)


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    if "weight" in needed:
        raise Unimplemented("weight: the class weights get no gradient; detach them")
    saved["grad"] = grad.contiguous()
    return {
        "logits": _cross_entropy_backward.apply(saved.copy()) if "logits" in needed else None,
        "labels": _target_gradient(saved, grad) if "labels" in needed else None,
    }


def _target_gradient(saved: Arguments, grad: Tensor) -> Tensor:
    """For probabilities as targets, such as a teacher's."""
    input = saved["logits"]
    target = saved["labels"]
    dim = saved["axis"] % input.dim()
    if saved["reduction"] == "none":
        grad = grad.unsqueeze(dim)
    elif saved["reduction"] == "mean":
        grad = grad * input.shape[dim] / input.numel()
    if saved["weight"] is not None:
        grad = grad * saved["weight"].reshape(-1, *[1] * (input.dim() - dim - 1))
    factor = grad * (saved["label_smoothing"] - 1)
    real = formulas.arithmetic_type(input)
    if saved["softcap"] is not None:
        capped = torch.tanh(input.to(real) / saved["softcap"]) * saved["softcap"]
        input = capped.masked_fill(input.isneginf(), -torch.inf)
    arguments = {"x": input, "axis": dim, "dtype": real, "temperature": saved["temperature"]}
    arguments.update(is_log=True, causal=False, masked_rows="nan", mask=None)
    log_p = _softmax.apply(arguments)
    # A class that adds nothing to the loss must not put an infinity into the gradient.
    adds_nothing = log_p.isneginf() & ((target == 0) | (factor == 0))
    return (log_p.masked_fill(adds_nothing, 0) * factor).to(target.dtype)


_cross_entropy.differentiate(
    _gradients, lambda _arguments, _loss, workspace: {"workspace": workspace}
)
