"""PyTorch's scaled_dot_product_attention on jagged tensors, as prim serves it."""

from typing import Any

import torch
from torch import Tensor

from prim.interop.torch import attention, eager
from prim.interop.torch.switch.reasons import Reason, are_finite, is_backend_chosen


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | Reason:
    """It has no threshold: PyTorch copies and pads even the smallest batch."""
    tensors = query, key, value
    if not all([tensor.layout == torch.jagged for tensor in tensors]):
        return Reason.ARGUMENTS
    if torch.compiler.is_compiling() or not eager.is_plain([each.values() for each in tensors]):
        return Reason.WATCHED
    if not (query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled("cpu")):
        return Reason.ARGUMENTS
    if is_backend_chosen():
        return Reason.BACKEND

    # PyTorch saves copies, so the program is free to overwrite its tensors and the result.
    needs_copies = eager.is_recorded(tensors)
    if needs_copies:
        query, key, value = query.clone(), key.clone(), value.clone()
    result = attention.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    ).values()
    if not are_finite(result) and _pytorch_has_a_kernel(tensors, is_causal):
        return Reason.SPECIAL_VALUES
    by_token = result.transpose(0, -2)
    if needs_copies or not by_token.is_contiguous():
        result = by_token.clone(memory_format=torch.contiguous_format).transpose(0, -2)
    return eager.jagged_like(query, result)


def is_for_prim(query: Tensor, *_others: Any, **_named: Any) -> bool:
    """If only the batch is ragged, PyTorch makes a dense call of it, which is served as such."""
    is_ragged_batch = query.is_nested and query.dim() > 3 and isinstance(query.size(-2), int)
    return query.is_cpu and not is_ragged_batch


def _pytorch_has_a_kernel(tensors: tuple[Tensor, ...], is_causal: bool) -> bool:
    query, key, _ = tensors
    if is_causal or query.dim() != 4 or query.size(1) != key.size(1):
        return False
    return all([tensor.transpose(1, 2).is_contiguous() for tensor in tensors])
