"""PyTorch's scaled_dot_product_attention, as prim serves it."""

import math

import torch
from torch import Tensor

from prim.interop.torch import attention, eager
from prim.interop.torch.switch import thresholds
from prim.interop.torch.switch.reasons import FLOATS, Reason, are_finite, is_backend_chosen


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | Reason:
    if not eager.is_plain((query, key, value, mask)):
        return Reason.WATCHED
    if not query.dim() == key.dim() == value.dim() >= 2:
        return Reason.ARGUMENTS
    is_training = eager.is_recorded((query, key, value, mask))
    hides_keys = is_causal or mask is not None
    if reason := _no_gain(query, key, hides_keys, dropout, is_training):
        return reason
    if not (_are_usual(query, key, value, enable_gqa) and 0 <= dropout < 1):
        return Reason.ARGUMENTS
    if mask is not None and (is_causal or not _is_usual_mask(mask, query)):
        return Reason.ARGUMENTS
    if is_backend_chosen():
        return Reason.BACKEND
    if hides_keys and not are_finite(query, key, value):  # PyTorch lets a hidden NaN through
        return Reason.SPECIAL_VALUES

    is_fused = eager.has_fused_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # The program is free to overwrite a tensor that PyTorch would not have saved.
    needs_copies = is_training and not is_fused
    if needs_copies:
        query, key, value = query.clone(), key.clone(), value.clone()
    if mask is not None and (needs_copies or (is_training and mask.dtype == torch.bool)):
        mask = without_repeats(mask).clone()
    result = attention.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if not are_finite(result):
        return Reason.SPECIAL_VALUES
    if is_fused:
        is_laid_out = result.stride() == torch.empty_like(query, device="meta").stride()
        return result if is_laid_out else torch.empty_like(query).copy_(result)
    if needs_copies or not result.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _no_gain(
    query: Tensor, key: Tensor, hides_keys: bool, dropout: float, is_training: bool
) -> Reason | None:
    *heads, queries, head_size = query.shape
    scores = math.prod(heads) * max(queries, thresholds.FEW_QUERIES) * key.shape[-2]
    if dropout:
        threshold = thresholds.ATTENTION_WITH_DROPOUT
    elif query.itemsize == 2:
        threshold = thresholds.ATTENTION_16_BIT
    else:
        threshold = thresholds.ATTENTION
    if not threshold.is_met(scores, is_training):
        return Reason.SMALL
    is_close = not dropout and query.itemsize > 2
    is_masked_decoding = hides_keys and queries < thresholds.FEW_QUERIES
    if is_close and (is_masked_decoding or head_size >= thresholds.WIDE_HEAD):
        return Reason.SHAPE
    return None


def _are_usual(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Of one type, not empty, and with nothing to broadcast."""
    if not (query.dtype == key.dtype == value.dtype and query.dtype in FLOATS):
        return False
    if not (query.numel() and value.numel()) or (enable_gqa and query.dim() < 3):
        return False
    shared = -3 if enable_gqa else -2
    return query.shape[:shared] == key.shape[:shared] and key.shape[:-1] == value.shape[:-1]


def _is_usual_mask(mask: Tensor, query: Tensor) -> bool:
    is_wider = mask.dtype == torch.float32 and query.itemsize == 2
    return (mask.dtype in (torch.bool, query.dtype) or is_wider) and 2 <= mask.dim() <= query.dim()


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded mask as it was before, so that a copy stays small."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
