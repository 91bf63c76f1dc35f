"""The attention function behind `attn_implementation="prim"`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops.attention.options import Window
from prim.interop.torch import scaled_dot_product_attention
from prim.interop.torch.attention_operators import Starts
from prim.interop.transformers import packed
from prim.interop.transformers.internals import records_attentions, supports_sdpa
from prim.interop.transformers.keywords import check_ignorable
from prim.interop.transformers.mask import LazyMask


class _Pattern(NamedTuple):
    """Which keys each query sees."""

    used_keys: int
    mask: Tensor | None = None
    is_causal: bool = False
    window: Window | None = None
    starts: Tensor | None = None
    """Those of the sequences that `position_ids` has packed."""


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
        has_bias = position_bias is not None or sinks is not None
        pattern = _pattern_of_mask(attention_mask, queries, keys, has_bias)
    else:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        if (is_causal or sliding_window) and not supports_sdpa(module):
            # "eager" reads neither, so in a model that has only "eager" they may well be wrong.
            is_causal, sliding_window = False, None
        pattern = _pattern_without_mask(bool(is_causal), sliding_window, queries, keys)
    if cu_seq_lens_k is not None:  # they count every key
        pattern = pattern._replace(used_keys=keys)
    mask = pattern.mask
    if position_bias is not None:
        mask = _combined(mask, _cropped(position_bias, keys))
    if pattern.used_keys < keys:
        key = key[..., : pattern.used_keys, :]
        value = value[..., : pattern.used_keys, :]
        mask = None if mask is None else _cropped(mask, pattern.used_keys)
    options: dict[str, Any] = {
        "dropout_p": dropout if dropout and getattr(module, "training", True) else 0.0,
        "is_causal": pattern.is_causal,
        "scale": scaling,
        "window": pattern.window,
        "softcap": softcap,
        "sinks": s_aux,
    }
    starts = packed.starts_of(cu_seq_lens_q, cu_seq_lens_k, pattern.starts)
    if starts is None:
        result = _attend(query, key, value, mask, sinks, options)
    elif mask is None and sinks is None:
        result = packed.attend_ragged(query, key, value, starts, **options)
    else:
        result = _attend_to_each(starts, query, key, value, mask, sinks, options)
    return result.contiguous(), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    options: dict[str, Any],
    query_offset: int | None = None,
) -> Tensor:
    """It gives [B, L, H, Dv]."""
    if sinks is not None:
        if options["window"]:
            raise Unimplemented("sinks: with a sliding_window, they need an attention_mask")
        key, value, mask = _with_sink_key(query, key, value, mask, sinks)
        query_offset = (query_offset or 0) + 1
    result = scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=True, query_offset=query_offset, **options
    )
    return result.transpose(1, 2)


@torch.compiler.disable  # a graph would be good for these starts only
def _attend_to_each(
    starts: Starts,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """A ragged call takes no mask, so each sequence gets a call, with its own part of the mask."""
    batch, _, queries, _ = query.shape
    keys = key.shape[-2]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(batch, -1, queries, keys)
    results = []
    for span in packed.spans(starts, batch, queries, keys):
        of_queries = span.row, slice(None), span.queries
        of_keys = span.row, slice(None), span.keys
        tensors = query[of_queries], key[of_keys], value[of_keys]
        own_mask = None if mask is None else mask[of_queries][..., span.keys]
        own_sinks = None if sinks is None else sinks[of_queries]
        results.append(_attend(*tensors, own_mask, own_sinks, options, span.query_offset))
    return torch.cat(results, 1).view(batch, queries, *results[0].shape[2:])


def _pattern_without_mask(is_causal: bool, width: int | None, queries: int, keys: int) -> _Pattern:
    """A lone query stands at the last key. Several causal ones start at the first."""
    window = None if width is None else (width - 1, width - 1)  # the width counts the query
    if is_causal and queries > 1:
        return _Pattern(min(queries, keys), is_causal=True, window=window)
    return _Pattern(keys, window=window)


def _pattern_of_mask(mask: Tensor, queries: int, keys: int, has_bias: bool) -> _Pattern:
    if isinstance(mask, LazyMask):
        if mask.floats is None:
            if mask.rule is not None and mask.shape[-2:] == (queries, keys) and not has_bias:
                width, starts = mask.rule
                window = None if width is None else (width - 1, 0)
                return _Pattern(keys, is_causal=True, window=window, starts=starts)
            mask.spell_out_rule()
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
        mask = with_infinities(mask, in_every_row=is_traced)
    return _Pattern(keys, mask)


def with_infinities(mask: Tensor, in_every_row: bool) -> Tensor:
    """Transformers hides a key by the type's minimum, but the kernels skip more with -inf.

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
