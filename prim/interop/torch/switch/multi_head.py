"""The one op that nn.MultiheadAttention and nn.TransformerEncoder run in evaluation mode.

It has its own attention inside, which never calls scaled_dot_product_attention.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from prim.interop.torch import eager
from prim.interop.torch.activations import softmax
from prim.interop.torch.attention import scaled_dot_product_attention
from prim.interop.torch.attention_operators import Starts, arguments_of, attend
from prim.interop.torch.switch import thresholds
from prim.interop.torch.switch.attention import without_repeats
from prim.interop.torch.switch.reasons import FLOATS, Reason, are_finite

_PADDING_MASK = 1
"""The `mask_type` of a mask that is [batch, keys]."""


class _Layer(NamedTuple):
    heads: int
    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor

    def fits(self, width: int, dtype: torch.dtype) -> bool:
        shapes = (3 * width, width), (3 * width,), (width, width), (width,)
        pairs = zip(self[1:], shapes, strict=True)
        are_alike = all([each.shape == shape and each.dtype == dtype for each, shape in pairs])
        return are_alike and dtype in FLOATS and self.heads > 0 and width % self.heads == 0

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """From [..., tokens, 3 * width], the query, key and value as [..., heads, tokens, size]."""
        return projected.unflatten(-1, (3, self.heads, -1)).transpose(-4, -2).unbind(-3)

    def output(self, attended: Tensor) -> Tensor:
        return linear(attended.transpose(-3, -2).flatten(-2), self.out_weight, self.out_bias)


def op_name(*arguments: object) -> str:
    """What the call is counted as. With `need_weights`, prim serves only the softmax."""
    need_weights = arguments[10] if len(arguments) > 10 else True
    return "softmax" if need_weights else "scaled_dot_product_attention"


def attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None] | Reason:
    if not eager.is_eager((x,)):
        return Reason.WATCHED
    if not (x is key is value and x.dim() == 3):
        return Reason.ARGUMENTS
    if _scores_of_a_head(x, width) * heads < thresholds.MULTI_HEAD:
        return Reason.SMALL
    layer = _Layer(heads, in_weight, in_bias, out_weight, out_bias)
    sequences = x.unbind() if x.is_nested else [x]
    if not eager.is_plain((*sequences, *layer[1:], mask)):
        return Reason.WATCHED
    if not (layer.fits(width, x.dtype) and all([each.shape[-1] == width for each in sequences])):
        return Reason.ARGUMENTS
    if x.is_nested:
        return Reason.ARGUMENTS if need_weights or mask is not None else _ragged(layer, sequences)

    kept = None
    if mask is not None:
        if (kept := _kept(mask, mask_type, x, heads)) is None:
            return Reason.ARGUMENTS
        if not kept.view(torch.uint8).amax(-1).all():  # PyTorch gives NaN for such a row
            return Reason.SPECIAL_VALUES
    projected = linear(x, in_weight, in_bias)
    if kept is not None and not are_finite(projected):
        return Reason.SPECIAL_VALUES
    query, key, value = layer.split(projected)
    weights = None
    if need_weights:
        weights = softmax((query * query.shape[-1] ** -0.5) @ key.mT, -1, mask=kept)
        attended = weights @ value
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = scaled_dot_product_attention(query, key, value, kept)
    return (layer.output(attended), weights) if are_finite(attended) else Reason.SPECIAL_VALUES


def _scores_of_a_head(x: Tensor, width: int) -> int:
    """Of a nested tensor, as if each sequence had the mean length."""
    tokens = x.numel() // max(width, 1)
    return tokens**2 // max(x.size(0), 1)


def _kept(mask: Tensor, mask_type: int | None, x: Tensor, heads: int) -> Tensor | None:
    """To this op, any entry but 0 hides its key, in a float mask too."""
    batch, tokens, _ = x.shape
    shapes = {
        0: (tokens, tokens),
        _PADDING_MASK: (batch, tokens),
        2: (batch, heads, tokens, tokens),
    }
    if mask_type is None or mask.shape != shapes.get(mask_type):
        return None
    kept = without_repeats(mask).logical_not()
    return kept[:, None, None] if mask_type == _PADDING_MASK else kept


def _ragged(layer: _Layer, sequences: Sequence[Tensor]) -> tuple[Tensor, None] | Reason:
    """The encoder turns a padded batch into a nested tensor."""
    lengths = [len(each) for each in sequences]
    projected = linear(torch.cat(list(sequences)), layer.in_weight, layer.in_bias)
    starts = torch.tensor([0, *itertools.accumulate(lengths)])
    attended, _ = attend(arguments_of(*layer.split(projected), starts=Starts(starts, starts)))
    if not are_finite(attended):
        return Reason.SPECIAL_VALUES
    output = layer.output(attended)
    return torch.nested.as_nested_tensor(list(output.split(lengths))), None
