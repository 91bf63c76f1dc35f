"""varlen_attn."""

from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops.attention.options import Window
from prim.functions.signature import Arguments
from prim.interop.torch.attention import check_heads
from prim.interop.torch.attention_operators import Starts, arguments_of, attend
from prim.interop.torch.bridge import check_tensor


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """As torch.nn.attention.varlen.varlen_attn, for CPU tensors.

    Sequences lie end to end in `query` [T, H, D], and in `key` and `value` [U, G, D]. `cu_seq_q`,
    `cu_seq_k` and `seqused_k` are `prim.attention`'s `query_starts`, `key_starts` and
    `key_lengths`, and errors in their values use those names.

    `window_size` is (left, right), with -1 for an open side, so (-1, 0) is causal. A sequence's
    last query stands at its last key. If `return_aux.lse` is true, the result comes in a tuple
    with the logsumexp, [H, T], which has no gradient.

    `max_q`, `max_k` and `num_splits` only tune a GPU's kernel, and are ignored. A `block_table`
    raises Unimplemented, and bad arguments InvalidArguments.
    """
    if block_table is not None:
        raise Unimplemented(
            "block_table: prim does not read a paged cache; pass the keys end to end"
        )
    if not (return_aux is None or hasattr(return_aux, "lse")):
        raise InvalidArguments(f"return_aux: expected an AuxRequest or None, got {return_aux!r}")
    starts = Starts(cu_seq_q, cu_seq_q if cu_seq_k is None else cu_seq_k)
    arguments = varlen_arguments(query, key, value, starts, scale, window_size, seqused_k)
    check_heads(query, key, enable_gqa)
    needs_logsumexp = return_aux is not None and return_aux.lse
    result, logsumexp = attend(arguments, needs_logsumexp=needs_logsumexp)
    result = result.transpose(0, 1)
    return (result, logsumexp) if needs_logsumexp else result


def varlen_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Starts,
    scale: float | None,
    window_size: Any,
    seqused_k: Tensor | None = None,
) -> Arguments:
    """The op's arguments, whose tensors have the heads first."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.is_nested:
            raise InvalidArguments(f"{name}: expected a dense tensor; pass a jagged one's values()")
        if tensor.dim() != 3:
            raise InvalidArguments(
                f"{name}: expected [tokens, heads, size], got {tuple(tensor.shape)}"
            )
    check_counts("cu_seq_q", starts.query)
    check_counts("cu_seq_k", starts.key)
    if seqused_k is not None:
        check_counts("seqused_k", seqused_k)
    return arguments_of(
        query.transpose(0, 1),
        key.transpose(0, 1),
        value.transpose(0, 1),
        starts=starts,
        key_lengths=seqused_k,
        window=_window(window_size),
        scale=scale,
    )


def check_counts(name: str, counts: Tensor) -> None:
    """For a vector that counts tokens."""
    check_tensor(name, counts, floating=False)
    if counts.dtype not in (torch.int32, torch.int64) or counts.dim() != 1:
        raise InvalidArguments(
            f"{name}: expected a vector of int32 or int64, "
            f"got {counts.dtype} of the shape {tuple(counts.shape)}"
        )


def _window(size: Any) -> Window:
    is_pair = isinstance(size, (tuple, list)) and len(size) == 2  # PyTorch 2.7 traces no union
    if not (is_pair and all([isinstance(side, (int, torch.SymInt)) for side in size])):
        raise InvalidArguments(f"window_size: expected two integers, got {size!r}")
    left, right = size
    return None if left < 0 else left, None if right < 0 else right
