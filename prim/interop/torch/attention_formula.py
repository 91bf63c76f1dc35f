"""Attention in plain PyTorch. It makes the whole matrix of scores."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from prim.desc.errors import Unimplemented
from prim.desc.ops.attention import dropout
from prim.functions.signature import Arguments
from prim.interop.torch import eager
from prim.interop.torch.formulas import arithmetic_type, hidden_by, is_empty_row


def attention(arguments: Arguments) -> Tensor:
    real = arithmetic_type(arguments["query"])
    query = arguments["query"].to(real)
    key, value = (_for_each_head(arguments[name].to(real), query) for name in ("key", "value"))
    keys = torch.arange(key.shape[-2], device=key.device)
    lengths = arguments["key_lengths"]
    hidden = []
    if lengths is not None:
        lengths = lengths.long().reshape((*lengths.shape, *[1] * min(query.dim(), 3)))
        is_unused = keys.unsqueeze(1) >= lengths
        key, value = torch.where(is_unused, 0, key), torch.where(is_unused, 0, value)
        hidden.append(keys >= lengths)
    hidden += _out_of_reach(query, keys, key.shape[-2] if lengths is None else lengths, arguments)

    scale, softcap, mask = arguments["scale"], arguments["softcap"], arguments["mask"]
    if scale is None:
        scale = query.shape[-1] ** -0.5 if query.shape[-1] else 1.0
    scores = query @ key.transpose(-2, -1) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        hidden.append(hidden_by(mask, real))
        if mask.is_floating_point():
            scores = scores + mask.to(real)
    for is_hidden in hidden:
        scores = scores.masked_fill(is_hidden, -math.inf)

    probabilities = _probabilities(scores, arguments["sinks"])
    if (seed := arguments["seed_tensor"]) is not None:
        if eager.is_onnx_export():
            raise Unimplemented("dropout_p: prim's dropout cannot be exported to ONNX; pass 0")
        chance = arguments["dropout"]
        is_kept = _random_bits(scores, seed) >= int(chance * 2**32) - 2**31
        probabilities = probabilities * is_kept / (1 - chance)
    return (probabilities @ value).to(arguments["query"].dtype)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    if query.dim() < 3 or tensor.shape[-3] == query.shape[-3]:
        return tensor
    heads = torch.arange(query.shape[-3], device=query.device)
    return tensor.index_select(-3, heads // (query.shape[-3] // tensor.shape[-3]))


def _out_of_reach(query: Tensor, keys: Tensor, lengths: Any, arguments: Arguments) -> list[Tensor]:
    """What each position rule hides."""
    queries, offset = query.shape[-2], arguments["query_offset"]
    positions = torch.arange(queries, device=query.device).unsqueeze(1)
    ahead = keys - (positions + (lengths - queries if offset is None else offset))
    left, right = arguments["left"], 0 if arguments["causal"] else arguments["right"]
    return ([] if left is None else [ahead < -left]) + ([] if right is None else [ahead > right])


def _probabilities(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is not None:
        per_head = sinks.to(scores.dtype).reshape((-1, 1, 1) if scores.dim() > 2 else (1, 1))
        scores = torch.cat([scores, per_head.expand(*scores.shape[:-1], 1)], -1)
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
