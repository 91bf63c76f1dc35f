"""scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Size, Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.attention import options
from prim.desc.ops.attention.descriptors import heads_of
from prim.engine.torch_data import is_causal_bias
from prim.interop.torch import eager, jagged
from prim.interop.torch.attention_operators import arguments_of, attend
from prim.interop.torch.bridge import check_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: options.Window | None = None,
    query_offset: int | None = None,
    key_lengths: Any = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As torch.nn.functional.scaled_dot_product_attention, for CPU tensors.

    `window`, `query_offset`, `key_lengths`, `softcap` and `sinks` are `prim.attention`'s. With
    `is_causal`, the offset defaults to 0, as in PyTorch. A float `attn_mask` and the sinks get
    their gradients. The dropout's seed comes from PyTorch's generator. Bad arguments raise
    InvalidArguments.

    Query, key and value may all be jagged nested tensors, [B, H, j, D]. They take no `attn_mask`.
    """
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    if sinks is not None:
        check_tensor("sinks", sinks)
    causal = checks.flag("is_causal", is_causal)
    if causal and query_offset is None:
        query_offset = 0
    jagged_query, starts = query, None
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise InvalidArguments("attn_mask: jagged tensors take none; use is_causal or window")
        starts = jagged.starts_of(query, key, value)
        query, key, value = query.values(), key.values(), value.values()
    if attn_mask is not None and is_causal_bias(attn_mask):
        query_offset = _offset_of_bias(attn_mask, query, key, query_offset)
        causal, attn_mask = True, None
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask, floating=False)
    if not (key_lengths is None or isinstance(key_lengths, Tensor)):
        key_lengths = torch.tensor(key_lengths, device=query.device)
    query, key, value = autocast(query, key, value)
    groups = checks.flag("enable_gqa", enable_gqa)
    if not _have_same_batch(query.shape, key.shape, value.shape, groups):
        query, key, value = _broadcast(query, key, value, groups)
    arguments = arguments_of(
        query,
        key,
        value,
        mask=attn_mask,
        starts=starts,
        key_lengths=key_lengths,
        sinks=sinks,
        causal=causal,
        window=window,
        query_offset=query_offset,
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
    )
    result, _ = attend(arguments)
    return result if starts is None else eager.jagged_like(jagged_query, result)


def _offset_of_bias(bias: Any, query: Tensor, key: Tensor, given: int | None) -> int | None:
    """The query offset that a CausalBias stands for. None is the bottom right."""
    if min(query.dim(), key.dim()) < 2:
        return given  # the op refuses these
    queries, keys = query.shape[-2], key.shape[-2]
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise InvalidArguments(
            f"attn_mask: expected a causal bias for {queries} queries and {keys} keys, "
            f"got one for {bias.seq_len_q} and {bias.seq_len_kv}"
        )
    is_upper_left = bias.variant.name == "UPPER_LEFT"
    offset = 0 if is_upper_left else keys - queries
    if given is not None and given != offset:
        raise InvalidArguments(
            f"attn_mask: this causal bias has the query offset {offset}, but is_causal or "
            f"query_offset asks for {given}; pass only one of them"
        )
    return 0 if is_upper_left else None


def check_heads(query: Tensor, key: Tensor, enable_gqa: Any) -> None:
    """For tensors whose dim 1 is the heads, and that do not broadcast."""
    if not checks.flag("enable_gqa", enable_gqa) and key.shape[1] != query.shape[1]:
        raise InvalidArguments(
            f"key: expected the query's {query.shape[1]} heads, got {key.shape[1]}; "
            "grouped heads need enable_gqa=True"
        )


def autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """In the types that PyTorch's attention would give them."""
    tensors = query, key, value
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return tuple([each if each.dtype == torch.float64 else each.to(dtype) for each in tensors])


def _broadcast(query: Tensor, key: Tensor, value: Tensor, groups: bool) -> tuple[Tensor, ...]:
    """PyTorch lets any of the three broadcast, and lets key and value differ in their heads."""
    tensors = query, key, value
    heads = heads_of(query.shape)
    if groups:
        key, value = (_with_heads(each, heads) for each in (key, value))
    try:
        outer = torch.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value)))
    except RuntimeError:
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors)
        raise InvalidArguments(
            f"query, key, value: expected leading dims that broadcast, got {shapes}; "
            "grouped heads need enable_gqa=True"
        ) from None
    return tuple(each.expand(*outer, *each.shape[-2:]) for each in (query, key, value))


def _have_same_batch(query: Size, key: Size, value: Size, groups: bool) -> bool:
    if len(query) == len(key) == len(value) == 4:  # by index, because a Size is slow to slice
        has_same_heads = key[1] == value[1] and (groups or key[1] == query[1])
        return has_same_heads and query[0] == key[0] == value[0]
    shared = -3 if groups else -2
    return len(query) == len(key) and query[:shared] == key[:shared] and key[:-2] == value[:-2]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    own = heads_of(tensor.shape)
    return tensor.repeat_interleave(heads // own, -3) if own > 1 and heads % own == 0 else tensor
