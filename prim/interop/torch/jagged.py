"""Checks the jagged nested tensors of an attention call, and finds their sequences."""

from typing import Any

import torch

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.interop.torch import eager
from prim.interop.torch.attention_operators import Starts


def starts_of(query: Any, key: Any, value: Any) -> Starts:
    """It checks that each tensor's `values()` hold its sequences end to end."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check(name, tensor)
    if not query.size(0) == key.size(0) == value.size(0):
        raise InvalidArguments(
            "query, key, value: expected as many sequences in each, "
            f"got {query.size(0)}, {key.size(0)} and {value.size(0)}"
        )
    # Ragged sizes are equal only if they come from the same tensor of offsets.
    if key.size(-2) != value.size(-2) and not torch.equal(key.offsets(), value.offsets()):
        raise InvalidArguments("value: expected sequences as long as the key's, got other offsets")
    return Starts(query.offsets(), key.offsets())


def _check(name: str, tensor: Any) -> None:
    if tensor.layout != torch.jagged:
        kind = "nested tensor of the strided layout" if tensor.is_nested else "dense tensor"
        raise InvalidArguments(
            f"{name}: expected query, key and value all dense or all jagged, got a {kind}"
        )
    if tensor.dim() not in (3, 4) or eager.ragged_dim(tensor) != tensor.dim() - 2:
        raise InvalidArguments(
            f"{name}: expected [batch, heads, ragged tokens, size] or [batch, ragged tokens, size],"
            f" got {tuple(tensor.shape)}"
        )
    if tensor.lengths() is not None:
        raise Unimplemented(
            f"{name}: this jagged tensor has lengths, and so holes between its sequences; "
            "call contiguous() on it before the heads are transposed"
        )
