"""scaled_dot_product_attention."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.attention import options
from prim.desc.ops.attention.descriptors import heads_of
from prim.desc.ops.labels import checked_softcap
from prim.engine.torch_data import is_causal_bias
from prim.functions.attention import ATTENTION, ATTENTION_BACKWARD
from prim.functions.signature import Signature
from prim.interop.torch import attention_formula, bridge, derived, seeds
from prim.interop.torch.batching import Batch
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.operator import Arguments, operator

_LONGEST_SIDE = 2**62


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
    """
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    if sinks is not None:
        check_tensor("sinks", sinks)
    causal = checks.flag("is_causal", is_causal)
    if causal and query_offset is None:
        query_offset = 0
    if attn_mask is not None and is_causal_bias(attn_mask):
        query_offset = _offset_of_bias(attn_mask, query, key, query_offset)
        causal, attn_mask = True, None
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask, floating=False)
    if not (key_lengths is None or isinstance(key_lengths, Tensor)):
        key_lengths = torch.tensor(key_lengths, device=query.device)
    if torch.is_autocast_enabled("cpu"):
        query, key, value = map(_autocast, (query, key, value))
    query, key, value = _broadcast(query, key, value, checks.flag("enable_gqa", enable_gqa))
    drops_all = checks.real("dropout_p", dropout_p) == 1
    dropout = 0.0 if drops_all else options.checked_dropout(dropout_p)
    left, right = options.checked_window(window) or (None, None)
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "mask": attn_mask,
        "key_lengths": key_lengths,
        "sinks": sinks,
        "seed_tensor": seeds.new_seed(query.device) if dropout else None,
        "causal": causal,
        "left": left and min(left, _LONGEST_SIDE),
        "right": right and min(right, _LONGEST_SIDE),
        "query_offset": options.checked_query_offset(query_offset),
        "scale": options.checked_scale(scale),
        "softcap": checked_softcap(softcap),
        "dropout": dropout or None,
    }
    result, _ = _attention(arguments)
    return result * 0 if drops_all else result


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


def _autocast(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.to(torch.get_autocast_dtype("cpu"))


def _broadcast(query: Tensor, key: Tensor, value: Tensor, groups: bool) -> tuple[Tensor, ...]:
    """PyTorch lets any of the three broadcast, and lets key and value differ in their heads."""
    tensors = query, key, value
    # A torch.Size is slow to slice.
    of_query, of_key, of_value = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    shared = -3 if groups else -2
    has_same_batch = len(of_query) == len(of_key) and of_query[:shared] == of_key[:shared]
    if has_same_batch and of_key[:-2] == of_value[:-2]:
        return tensors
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


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    own = heads_of(tensor.shape)
    return tensor.repeat_interleave(heads // own, -3) if own > 1 and heads % own == 0 else tensor


def _vmap(batch: Batch, arguments: Arguments) -> Arguments | None:
    """Each sample has a seed, and may have sinks or their gradient, where a call has only one."""
    rank = batch.rank("query")
    if rank < 3 or "seed_tensor" in batch.tensors or "sinks" in batch.tensors:
        return None
    return batch.whole(arguments, {"mask": rank, "key_lengths": rank - 3})


@operator(
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? key_lengths, Tensor? sinks, "
    "Tensor? seed, bool causal, SymInt? left, SymInt? right, SymInt? query_offset, float? scale, "
    "float? softcap, float? dropout",
    returns="(Tensor, Tensor)",
    formula=attention_formula.attention,
    vmap=_vmap,
    seed="seed_tensor",
)
def _attention(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor]:
    arguments["return_logsumexp"] = True
    return _run(run, ATTENTION, arguments)


def _with_gradients(arguments: Arguments) -> list[str]:
    optional = [name for name in ("mask", "sinks") if arguments[f"return_diff_{name}"]]
    return ["query", "key", "value", *optional]


def _backward_formula(arguments: Arguments) -> list[Tensor]:
    names, grads = _with_gradients(arguments), [arguments["diff_dst"]]
    return derived.gradients(attention_formula.attention, arguments, names, grads)


@operator(
    "Tensor dst, Tensor logsumexp, Tensor diff_dst, bool of_mask, bool of_sinks, "
    + _attention.parameters,
    returns="Tensor[]",
    formula=_backward_formula,
    vmap=_vmap,
    of_mask="return_diff_mask",
    of_sinks="return_diff_sinks",
    **_attention.renames,
)
def _attention_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    return list(_run(run, ATTENTION_BACKWARD, arguments))


def _run(run: Run, signature: Signature, arguments: Arguments) -> Any:
    if run is bridge.allocate:
        ATTENTION.prepare(arguments)  # it checks the shapes, which a real call does for itself
    else:
        seed, window = arguments["seed_tensor"], (arguments["left"], arguments["right"])
        arguments["seed"] = None if seed is None else seed.item()
        arguments["window"] = None if window == (None, None) else window
        arguments["dropout"] = arguments["dropout"] or 0.0
    return run(signature, arguments, keeps_order=True)


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    if saved["seed_tensor"] is not None:
        seeds.make_draws_repeatable()
    # The gradient of a sum is broadcast, and would need a kernel of its own.
    saved["diff_dst"] = grad if grad.stride(-1) == 1 else grad.contiguous()
    saved.update(return_diff_mask="mask" in needed, return_diff_sinks="sinks" in needed)
    return dict(zip(_with_gradients(saved), _attention_backward(saved), strict=True))


_attention.differentiate(_gradients, lambda _, dst, logsumexp: {"dst": dst, "logsumexp": logsumexp})
