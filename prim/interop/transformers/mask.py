"""The mask that a model gets under `attn_implementation="prim"`.

A model's own code may read the mask: to add a bias to it, or to compute attention without the
interface. Such code expects the float mask of "eager", and would silently misread a bool mask or
None. So the mask acts as that float tensor, but is only filled in if something reads it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from prim.interop.torch.eager import is_eager
from prim.interop.transformers.mask_rule import CausalRule, causal_rule

# The placeholder answers these. `torch.compile` asks most of them of each tensor that it is given,
# and guards on the answers, so they must be true of the placeholder and must not fill the mask.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "is_leaf", "_base"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_mkldnn", "is_quantized", "is_nested"),
)
_METHODS = (
    *("size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "_is_view"),
    *("is_floating_point", "is_conj", "is_neg", "is_inference"),
)
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}


class LazyMask(Tensor):
    """A float mask [B, 1, L, S], with a cheaper description of itself for prim's attention."""

    visible: Tensor | None
    """The mask as bools, unless `is_causal` or `rule` says all."""
    rule: CausalRule | None
    """The whole of a mask that has a sliding window or packed sequences, and no padding."""
    make_visible: Callable[[], Tensor]
    """Gives the bools that the rule stands for."""
    is_causal: bool
    """Whether query i sees only the keys up to i."""
    used_keys: int
    """No query sees a key from here on, as in the unused part of a static cache."""
    floats: Tensor | None
    """The values, once something has read them. It may have changed them too."""

    def spell_out_rule(self) -> None:
        if self.rule is not None and self.visible is None:
            self.visible = self.make_visible()

    def filled(self) -> Tensor:
        if self.floats is None:
            self.spell_out_rule()
            self.floats = _as_floats(self.visible, self.is_causal, self.shape, self.dtype)
        return self.floats

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:  # `generate` asks for it
            return args[0]
        if func in _NEEDS_NO_VALUES or func is Tensor.to:
            result = super().__torch_function__(func, (), args, kwargs)
            if func is not Tensor.to or result is args[0]:
                return result
        return func(*_filled(args), **{name: _filled(each) for name, each in kwargs.items()})


def _filled(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(_filled, argument))
    return argument.filled() if isinstance(argument, LazyMask) else argument


def _as_floats(
    visible: Tensor | None, is_causal: bool, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if visible is None:
        visible = torch.ones(shape[-2:], dtype=torch.bool)
        visible = (visible.tril() if is_causal else visible).expand(shape)
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any] = causal_mask_function,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    **arguments: Any,
) -> Tensor:
    """The function for Transformers' AttentionMaskInterface.

    It never gives None, which would leave the pattern to a module's `is_causal`. Some modules
    have that wrong.
    """
    make_visible = functools.partial(
        sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        mask_function=mask_function,
        **arguments,
    )
    if torch.compiler.is_compiling() or not is_eager([arguments.get("attention_mask")]):
        return _plain_mask(make_visible, dtype)
    is_known_pattern = mask_function is causal_mask_function or bool(arguments.get("local_size"))
    rule = _rule(mask_function, q_length, kv_length, arguments)
    may_be_causal = allow_is_causal_skip and is_known_pattern and rule is None
    visible = make_visible(allow_is_causal_skip=may_be_causal) if rule is None else None
    is_causal = visible is None and may_be_causal and q_length > 1
    shape = (batch_size, 1, q_length, kv_length) if visible is None else visible.shape
    # NaN, so that any code which gets past `__torch_function__` cannot go unnoticed.
    placeholder = torch.full((), math.nan, dtype=dtype, device=arguments.get("device"))
    mask = placeholder.expand(shape).as_subclass(LazyMask)
    mask.visible = visible
    mask.rule = rule
    if rule is not None:
        # A static cache goes on to change its offset in place.
        mask.make_visible = functools.partial(make_visible, allow_is_causal_skip=False, q_offset=0)
    mask.is_causal = is_causal
    mask.used_keys = min(q_length, kv_length) if is_causal else _used_keys(visible, kv_length)
    mask.floats = None
    return mask


def _rule(
    mask_function: Callable[..., Any], q_length: int, kv_length: int, arguments: dict[str, Any]
) -> CausalRule | None:
    """Only for tokens that attend to themselves, with no padding and nothing cached before them."""
    if mask_function is causal_mask_function or q_length != kv_length:
        return None
    if arguments.get("q_offset", 0) or arguments.get("kv_offset", 0):
        return None
    padding = arguments.get("attention_mask")
    if padding is not None and not (padding.shape[-1] == kv_length and padding.all()):
        return None
    rule = causal_rule(mask_function)
    if rule is None or rule.starts is not None:
        return rule
    return rule if rule.width and rule.width <= kv_length else None  # a wider one hides nothing


def _plain_mask(make_visible: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
    """The mask for a tracer. It takes no short cut, which would hold for this padding only."""
    visible = make_visible(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask: Any = _as_floats(visible, False, visible.shape, dtype)
    mask.stands_for_lazy_mask = True  # so a query that sees no key gets 0, as without the tracer
    return mask


def _used_keys(visible: Tensor | None, keys: int) -> int:
    if visible is None or not visible.is_cpu or visible[..., -1:].any():
        return keys
    seen = np.flatnonzero(visible.numpy().any(axis=(0, 1, 2)))
    return int(seen[-1]) + 1 if seen.size else keys
