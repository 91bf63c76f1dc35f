"""Recognises those of Transformers' mask functions that the kernels can follow without a mask."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

_REMAPPED = "remap_positions_for_packed_sequence"


class CausalRule(NamedTuple):
    """A query sees itself and the earlier keys of its own sequence."""

    width: int | None
    """That of the sliding window, which counts the query."""
    starts: Tensor | None
    """Those of packed sequences, among the tokens of the flattened batch."""


def causal_rule(mask_function: Callable[..., Any]) -> CausalRule | None:
    """None unless the function is causal, perhaps with a window and packed sequences."""
    is_causal, width, starts = False, None, None
    terms = [mask_function]
    while terms:
        term = terms.pop()
        if term is masking_utils.causal_mask_function:
            is_causal = True
        elif joined := _captured(term, "and_masks"):
            terms += joined["mask_functions"]
        elif width is None and (overlay := _captured(term, "sliding_window_overlay")):
            width = overlay["sliding_window"]
        elif starts is None and (packed := _captured(term, "packed_sequence_mask_function")):
            starts = _starts(packed["packed_sequence_mask"])
        elif starts is not None and (moved := _captured(term, _REMAPPED)):
            # Within a packed sequence, positions are as far apart as indices are.
            terms.append(moved["mask_function"])
        else:
            return None
    is_usual_width = width is None or (type(width) is int and width > 0)
    return CausalRule(width, starts) if is_causal and is_usual_width else None


def _captured(function: Any, maker: str) -> dict[str, Any]:
    """The variables of a closure, if that function of Transformers made it."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return {}
    if not function.__qualname__.startswith(f"{maker}.<locals>."):
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)


def _starts(sequences: Tensor) -> Tensor:
    """From the number of each token's sequence within its row, [B, L]."""
    is_first = sequences.diff(prepend=sequences[:, :1] - 1) != 0
    return torch.cat([is_first.flatten(), is_first.new_ones(1)]).nonzero().flatten()
