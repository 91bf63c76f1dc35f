"""Attention in plain PyTorch. It makes the whole matrix of scores."""

import math
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from prim.desc.errors import Unimplemented
from prim.desc.ops.attention import dropout
from prim.functions.signature import Arguments
from prim.interop.torch import eager
from prim.interop.torch.formulas import arithmetic_type, hidden_by, is_empty_row


class _Places(NamedTuple):
    """Where each token stands in its own sequence. They broadcast to the scores."""

    queries: Tensor
    keys: Tensor
    is_unused: Tensor | None
    """For each key, whether it lies past its sequence's length."""
    is_apart: Tensor | None = None
    """Whether a query and a key are of different sequences."""


def attention(arguments: Arguments) -> Tensor:
    places = _places(arguments)
    scores = _scores(arguments, places)
    return weighted_values(scores, _for_scores("value", arguments, places), arguments)


def weighted_values(scores: Tensor, value: Tensor, arguments: Arguments) -> Tensor:
    probabilities = _probabilities(scores, arguments["sinks"])
    if (seed := arguments["seed_tensor"]) is not None:
        if eager.is_onnx_export():
            raise Unimplemented("dropout_p: prim's dropout cannot be exported to ONNX; pass 0")
        chance = arguments["dropout"]
        is_kept = _random_bits(scores, seed) >= int(chance * 2**32) - 2**31
        probabilities = probabilities * is_kept / (1 - chance)
    return (probabilities @ value).to(arguments["query"].dtype)


def logsumexp(arguments: Arguments) -> Tensor:
    scores = _scores(arguments, _places(arguments))
    return _with_sinks(scores, arguments["sinks"]).logsumexp(-1)


def scaled_products(key: Tensor, arguments: Arguments) -> Tensor:
    """`key` has the arithmetic type, and a head for each of the query's."""
    query, scale = arguments["query"], arguments["scale"]
    if scale is None:
        scale = query.shape[-1] ** -0.5 if query.shape[-1] else 1.0
    return query.to(key.dtype) @ key.transpose(-2, -1) * scale


def _scores(arguments: Arguments, places: _Places) -> Tensor:
    """With -inf for each key that is hidden."""
    real = arithmetic_type(arguments["query"])
    scores = scaled_products(_for_scores("key", arguments, places), arguments)
    softcap, mask = arguments["softcap"], arguments.get("mask")
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    hidden = [places.is_unused, places.is_apart, *_out_of_reach(places, arguments)]
    if mask is not None:
        hidden.append(hidden_by(mask, real))
        if mask.is_floating_point():
            scores = scores + mask.to(real)
    for is_hidden in hidden:
        if is_hidden is not None:
            scores = scores.masked_fill(is_hidden, -math.inf)
    return scores


def _places(arguments: Arguments) -> _Places:
    query, key = arguments["query"], arguments["key"]
    queries = torch.arange(query.shape[-2], device=query.device).unsqueeze(1)
    keys = torch.arange(key.shape[-2], device=key.device).unsqueeze(0)
    if arguments.get("query_starts") is not None:
        return _ragged_places(queries, keys, arguments)
    lengths, offset = arguments["key_lengths"], arguments["query_offset"]
    if lengths is not None:
        lengths = lengths.long().reshape((*lengths.shape, *[1] * min(query.dim(), 3)))
    if offset is None:
        offset = (key.shape[-2] if lengths is None else lengths) - query.shape[-2]
    return _Places(queries + offset, keys, None if lengths is None else keys >= lengths)


def _ragged_places(queries: Tensor, keys: Tensor, arguments: Arguments) -> _Places:
    """From the tokens' indices in the whole tensors."""
    query_starts, key_starts = arguments["query_starts"], arguments["key_starts"]
    # Each token's sequence. ONNX has nothing like `bucketize`.
    of_query = (queries.unsqueeze(-1) >= query_starts[1:]).sum(-1)
    of_key = (keys.unsqueeze(-1) >= key_starts[1:]).sum(-1)
    lengths = key_starts[1:] - key_starts[:-1]
    if arguments["key_lengths"] is not None:
        lengths = arguments["key_lengths"].long().expand_as(lengths)
    if (offset := arguments["query_offset"]) is None:
        offset = (lengths - (query_starts[1:] - query_starts[:-1]))[of_query]
    queries = queries - query_starts[of_query] + offset
    keys = keys - key_starts[of_key]
    return _Places(queries, keys, keys >= lengths[of_key], of_query != of_key)


def _for_scores(name: str, arguments: Arguments, places: _Places) -> Tensor:
    """The key or the value, with zeros for the unused tokens, which may hold anything."""
    query = arguments["query"]
    tensor = for_each_head(arguments[name].to(arithmetic_type(query)), query)
    if places.is_unused is None:
        return tensor
    return torch.where(places.is_unused.transpose(-2, -1), 0, tensor)


def for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    if query.dim() < 3 or tensor.shape[-3] == query.shape[-3]:
        return tensor
    heads = torch.arange(query.shape[-3], device=query.device)
    return tensor.index_select(-3, heads // (query.shape[-3] // tensor.shape[-3]))


def _out_of_reach(places: _Places, arguments: Arguments) -> list[Tensor]:
    """What each position rule hides."""
    ahead = places.keys - places.queries
    left, right = arguments["left"], 0 if arguments["causal"] else arguments["right"]
    return ([] if left is None else [ahead < -left]) + ([] if right is None else [ahead > right])


def _with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores
    per_head = sinks.to(scores.dtype).reshape((-1, 1, 1) if scores.dim() > 2 else (1, 1))
    return torch.cat([scores, per_head.expand(*scores.shape[:-1], 1)], -1)


def _probabilities(scores: Tensor, sinks: Tensor | None) -> Tensor:
    scores = _with_sinks(scores, sinks)
    is_empty = is_empty_row(scores, [-1])
    probabilities = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return probabilities if sinks is None else probabilities[..., :-1]


@attrs.frozen
class _Unsigned:
    """The unsigned integers that dropout's generator needs, held in int64, which wraps alike."""

    value: Tensor
    bits: int

    def _new(self, value: Tensor) -> "_Unsigned":
        return _Unsigned(value if self.bits == 64 else value & (2**self.bits - 1), self.bits)

    def __add__(self, other: Any) -> "_Unsigned":
        return self._new(self.value + _signed(other))

    def __mul__(self, other: Any) -> "_Unsigned":
        return self._new(self.value * _signed(other))

    def __xor__(self, other: Any) -> "_Unsigned":
        return self._new(self.value ^ _signed(other))

    def __or__(self, other: Any) -> "_Unsigned":
        return self._new(self.value | _signed(other))

    def __rshift__(self, count: int) -> "_Unsigned":
        return self._new((self.value >> count) & (2 ** (64 - count) - 1))


def _signed(number: Any) -> Any:
    return number.value if isinstance(number, _Unsigned) else (number + 2**63) % 2**64 - 2**63


def _random_bits(scores: Tensor, seed: Tensor) -> Tensor:
    """For each score, the very bits that the kernels draw, as a signed integer of 32 bits."""

    def indices(axis: int) -> Tensor:
        """Along an axis that is counted from the last."""
        return torch.arange(scores.shape[-1 - axis], device=scores.device).view(-1, *[1] * axis)

    zero = _Unsigned(torch.zeros_like(seed), 64)
    counter = zero
    for axis in range(1, scores.dim()):
        counter = counter + _Unsigned(indices(axis), 64) * dropout.axis_weight(zero + axis)
    row = dropout.row_bits(_Unsigned(seed, 64), counter)
    low, high = _Unsigned(row.value & (2**32 - 1), 32), _Unsigned((row >> 32).value, 32)
    bits = dropout.random_bits(low, high, _Unsigned(indices(0), 32)).value
    return (bits ^ 2**31) - 2**31
