"""The attention function behind `attn_implementation="prim"`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops.attention.options import Window
from prim.interop.torch import scaled_dot_product_attention
from prim.interop.transformers.internals import records_attentions, supports_sdpa
from prim.interop.transformers.keywords import check_ignorable
from prim.interop.transformers.mask import LazyMask


class _Pattern(NamedTuple):
    """Which keys each query sees."""

    used_keys: int
    mask: Tensor | None = None
    is_causal: bool = False
    window: Window | None = None


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function for Transformers' AttentionInterface. It gives ([B, L, H, Dv], None).

    `s_aux` has a sink for each head, and `sinks` one for each query, as [B, H, L, 1].
    """
    check_ignorable(module, others)
    if records_attentions(module, others):
        raise Unimplemented(
            "output_attentions: the call or the model's config asks for the probabilities, which "
            'prim\'s attention never holds; use attn_implementation="eager"'
        )
    queries, keys = query.shape[-2], key.shape[-2]
    if attention_mask is not None:
        pattern = _pattern_of_mask(attention_mask, queries, keys)
    else:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        if (is_causal or sliding_window) and not supports_sdpa(module):
            # "eager" reads neither, so in a model that has only "eager" they may well be wrong.
            is_causal, sliding_window = False, None
        pattern = _pattern_without_mask(bool(is_causal), sliding_window, queries, keys)
    mask = pattern.mask
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _combined(mask, _same_sequence(cu_seq_lens_q, cu_seq_lens_k, query, key))
    if position_bias is not None:
        mask = _combined(mask, _cropped(position_bias, keys))
    if pattern.used_keys < keys:
        key = key[..., : pattern.used_keys, :]
        value = value[..., : pattern.used_keys, :]
        mask = None if mask is None else _cropped(mask, pattern.used_keys)
    query_offset = None
    if sinks is not None:
        if pattern.window:
            raise Unimplemented("sinks: with a sliding_window, they need an attention_mask")
        key, value, mask = _with_sink_key(query, key, value, mask, sinks)
        query_offset = 1
    result = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout if dropout and getattr(module, "training", True) else 0.0,
        pattern.is_causal,
        scale=scaling,
        enable_gqa=True,
        window=pattern.window,
        query_offset=query_offset,
        softcap=softcap,
        sinks=s_aux,
    )
    return result.transpose(1, 2).contiguous(), None


def _pattern_without_mask(is_causal: bool, width: int | None, queries: int, keys: int) -> _Pattern:
    """A lone query stands at the last key. Several causal ones start at the first."""
    window = None if width is None else (width - 1, width - 1)  # the width counts the query
    if is_causal and queries > 1:
        return _Pattern(min(queries, keys), is_causal=True, window=window)
    return _Pattern(keys, window=window)


def _pattern_of_mask(mask: Tensor, queries: int, keys: int) -> _Pattern:
    if isinstance(mask, LazyMask):
        if mask.floats is None:
            if mask.visible is None and not mask.is_causal:
                return _Pattern(keys)
            if mask.shape[-2:] == (queries, keys):
                # A compiled graph would be good for one count of used keys only.
                used_keys = keys if torch.compiler.is_compiling() else mask.used_keys
                return _Pattern(used_keys, mask.visible, mask.is_causal)
        mask = mask.filled()
    if not isinstance(mask, Tensor):
        raise InvalidArguments(f"attention_mask: expected a tensor, got {type(mask).__name__}")
    is_traced = getattr(mask, "stands_for_lazy_mask", False)
    mask = _cropped(mask, keys)
    is_shared_by_heads = mask.dim() == 4 and mask.shape[1] == 1
    if is_shared_by_heads and mask.is_floating_point() and not mask.requires_grad:
        mask = _with_infinities(mask, in_every_row=is_traced)
    return _Pattern(keys, mask)


def _with_infinities(mask: Tensor, in_every_row: bool) -> Tensor:
    """Transformers hides a key by the type's minimum, but the kernels skip only -inf.

    A row that is all at the minimum gives the mean of the values, and one that is all -inf gives 0.
    """
    least = torch.finfo(mask.dtype).min
    hidden = mask == least
    if not in_every_row:
        hidden = hidden & (mask.amax(-1, keepdim=True) > least / 2)
    return mask.masked_fill(hidden, -math.inf)


def _cropped(mask: Tensor, keys: int) -> Tensor:
    return mask[..., :keys] if mask.shape[-1] > keys else mask


def _combined(first: Tensor | None, second: Tensor) -> Tensor:
    """One mask with the effect of both. Each is bool or float."""
    if first is None:
        return second
    if first.is_floating_point():
        return first + second if second.is_floating_point() else first.where(second, -math.inf)
    return second.where(first, -math.inf) if second.is_floating_point() else first & second


def _same_sequence(
    query_bounds: Tensor | None, key_bounds: Tensor | None, query: Tensor, key: Tensor
) -> Tensor:
    """The bool mask of packed sequences, whose bounds count the tokens of the flattened batch."""
    batch, length = query.shape[0], query.shape[-2]
    if query_bounds is None or key_bounds is None or not torch.equal(query_bounds, key_bounds):
        raise Unimplemented("cu_seq_lens_q, cu_seq_lens_k: expected both, and equal")
    if key.shape[-2] != length or query_bounds[-1] != batch * length:
        raise Unimplemented(
            f"cu_seq_lens_q, cu_seq_lens_k: they cover {int(query_bounds[-1])} tokens, but there "
            f"are {batch * length} queries and {batch * key.shape[-2]} keys"
        )
    tokens = torch.arange(batch * length).view(batch, 1, length)
    sequences = torch.bucketize(tokens, query_bounds, right=True)
    return sequences[..., :, None] == sequences[..., None, :]


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A query's own sink is the bias of one more key, in front, whose key and value are 0."""
    rows = query.shape[:-1]
    if sinks.shape != (*rows, 1):
        raise InvalidArguments(f"sinks: expected the shape {(*rows, 1)}, got {tuple(sinks.shape)}")
    bias = _combined(mask, sinks.new_zeros(())).expand(*rows, key.shape[-2])
    in_front = 0, 0, 1, 0
    return pad(key, in_front), pad(value, in_front), torch.cat([sinks, bias], -1)
