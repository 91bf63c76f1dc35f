"""PyTorch's ops on rows, as prim serves them. Each has the parameters of the op in `aten`."""

import torch
from torch import Tensor

from prim.interop.torch import activations, bridge, distributions, eager, losses
from prim.interop.torch.switch import thresholds
from prim.interop.torch.switch.reasons import FLOATS, Reason, are_finite

_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def _against(
    input: Tensor, threshold: thresholds.Threshold, dtype: torch.dtype | None = None
) -> Reason | None:
    if not eager.is_plain((input,)):
        return Reason.WATCHED
    if not threshold.is_met(input.numel(), input.requires_grad and torch.is_grad_enabled()):
        return Reason.SMALL
    return None if {input.dtype, dtype or input.dtype} <= FLOATS else Reason.ARGUMENTS


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | Reason:
    return _against(input, thresholds.SOFTMAX, dtype) or activations.softmax(
        input, dim, dtype=dtype
    )


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | Reason:
    return _against(input, thresholds.SOFTMAX, dtype) or activations.log_softmax(
        input, dim, dtype=dtype
    )


def logsumexp(input: Tensor, dims: list[int], keepdim: bool = False) -> Tensor | Reason:
    """It runs below autograd, which keeps PyTorch's backward pass."""
    if reason := _against(input, thresholds.LOGSUMEXP):
        return reason
    if not input.is_contiguous():  # the strides of PyTorch's result would follow the input's
        return Reason.ARGUMENTS
    with torch.no_grad():
        return distributions.logsumexp(input, dims, keepdim).to(input.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | Reason:
    if reason := _against(input, thresholds.CROSS_ENTROPY):
        return reason
    if not eager.is_plain((target, weight)):
        return Reason.WATCHED
    has_probabilities = target.shape == input.shape
    if has_probabilities:
        fits = target.dtype == input.dtype and ignore_index == -100
    else:
        fits = target.dtype == torch.int64 and input.dim() > 1
    if weight is not None:
        fits = fits and weight.dtype == input.dtype and not weight.requires_grad
    if not (fits and reduction in _REDUCTIONS):
        return Reason.ARGUMENTS

    # PyTorch multiplies special values by 0 where prim leaves them out.
    is_training = eager.is_recorded((input, target))
    has_zeros = has_probabilities or weight is not None
    if (has_zeros or (is_training and (target == ignore_index).any())) and not are_finite(input):
        return Reason.SPECIAL_VALUES
    if is_training:  # PyTorch does not save the logits, so the program is free to overwrite them
        input = bridge.with_huge_pages(torch.empty_like(input)).copy_(input)
        if label_smoothing and has_probabilities:
            target = target.clone()
    loss = losses.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )
    may_be_empty = _REDUCTIONS[reduction] == "mean" and loss.item() == 0  # then PyTorch gives NaN
    if may_be_empty or not are_finite(loss):
        return Reason.SPECIAL_VALUES
    return loss.to(input.dtype)


def small_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """PyTorch's own would come back to Python for its log_softmax, which a small model notices."""
    if label_smoothing or input.dim() != 2 or type(target) is not Tensor or target.dim() != 1:
        return None
    return eager.cross_entropy_by_parts(input, target, weight, reduction, ignore_index)
