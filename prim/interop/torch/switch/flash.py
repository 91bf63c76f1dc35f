"""CPU kernels for the flash attention ops, which PyTorch's varlen_attn calls.

PyTorch has them only for GPUs, so no call can be left to it: one that prim cannot take raises.
"""

from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import Unimplemented
from prim.functions.signature import Arguments
from prim.interop.torch.attention_operators import Starts, attend, ragged_gradients
from prim.interop.torch.varlen import varlen_arguments


def forward(*arguments: Any, **named: Any) -> tuple[Tensor, ...]:
    """aten::_flash_attention_forward. Its last three results are for dropout and debugging."""
    with torch.no_grad():  # PyTorch records the op itself
        result, logsumexp = attend(_arguments(*arguments, **named), needs_logsumexp=True)
    return result.transpose(0, 1), logsumexp, *[result.new_empty(0) for _ in range(3)]


def forward_into(out: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """aten::_flash_attention_forward_no_dropout_inplace."""
    result, logsumexp, *_ = forward(*arguments, **named)
    out.copy_(result)
    return logsumexp


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    *others: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    """aten::_flash_attention_backward."""
    with torch.no_grad():
        arguments = _arguments(query, key, value, *others, **named)
        found = ragged_gradients(arguments, result.transpose(0, 1), logsumexp, grad.transpose(0, 1))
    return tuple([gradient.transpose(0, 1) for gradient in found.values()])


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    *_for_dropout: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> Arguments:
    for name, given in (others | {"dropout_p": dropout_p or None}).items():
        if given is not None:
            raise Unimplemented(f"{name}: prim's flash attention for the CPU does not take it")
    if cu_seq_q is None:
        raise Unimplemented("cu_seq_q: prim's flash attention for the CPU needs a ragged batch")
    starts = Starts(cu_seq_q, cu_seq_q if cu_seq_k is None else cu_seq_k)
    left = -1 if window_size_left is None else window_size_left
    right = -1 if window_size_right is None else window_size_right
    window_size = left, 0 if is_causal else right
    return varlen_arguments(query, key, value, starts, scale, window_size, seqused_k)
