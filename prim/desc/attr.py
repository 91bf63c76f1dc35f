"""Attributes: what a primitive does beyond its op descriptor."""

import math
from typing import Any

import attrs

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.tensors import tensor

ELTWISE_ALGORITHMS = (
    *("relu", "elu", "linear", "clip", "clip_v2", "pow", "logistic", "swish", "soft_relu", "mish"),
    *("hardsigmoid", "hardswish", "gelu_erf", "gelu_tanh", "round", "abs", "square", "sqrt"),
    *("exp", "log", "tanh"),
)
BINARY_ALGORITHMS = ("add", "sub", "mul", "div", "min", "max", "ge", "gt", "le", "lt", "eq", "ne")
MAX_POST_OPS = 32

# oneDNN has these under a second name, which only its backward pass tells apart.
_TWINS = {
    f"{name}_use_dst_for_bwd": name
    for name in ("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2")
}
_SCALABLE = ("src", "dst")


def _eltwise_algorithm(value: Any) -> str:
    return checks.choice("algorithm", _TWINS.get(str(value).lower(), value), ELTWISE_ALGORITHMS)


def _binary_algorithm(value: Any) -> str:
    return checks.choice("algorithm", value, BINARY_ALGORITHMS)


def _scratchpad_owner(value: Any) -> str:
    return checks.choice("scratchpad", value, ("library", "user"))


def _alpha(value: Any) -> float:
    return checks.real("alpha", value)


def _beta(value: Any) -> float:
    return checks.real("beta", value)


def _not_nan(_: Any, field: "attrs.Attribute[float]", value: float) -> None:
    if math.isnan(value):
        raise InvalidArguments(f"{field.name}: expected a number, got nan")


@attrs.frozen
class Eltwise:
    """A post-op that maps each value. What `alpha` and `beta` mean depends on the algorithm."""

    algorithm: str = attrs.field(converter=_eltwise_algorithm)
    alpha: float = attrs.field(default=0.0, converter=_alpha, validator=_not_nan)
    beta: float = attrs.field(default=0.0, converter=_beta, validator=_not_nan)

    def __attrs_post_init__(self) -> None:
        if self.algorithm.startswith("clip") and self.alpha > self.beta:
            raise InvalidArguments(
                f"alpha: clip expects alpha <= beta, got {self.alpha} and {self.beta}"
            )
        if self.algorithm == "soft_relu" and self.alpha == 0:
            raise InvalidArguments("alpha: soft_relu divides by alpha, got 0")


@attrs.frozen
class Binary:
    """A post-op that combines each value (on the left) with a tensor that broadcasts to dst."""

    algorithm: str = attrs.field(converter=_binary_algorithm)
    md: MemoryDesc = attrs.field(validator=lambda _, field, md: tensor(field.name, md))


def _scaled_tensors(names: Any) -> tuple[str, ...]:
    if isinstance(names, str):
        names = [names]
    elif not isinstance(names, set | frozenset):
        names = checks.sequence("runtime_scales", names, "tensor names")
    scaled = {checks.choice("runtime_scales", name, _SCALABLE) for name in names}
    return tuple(name for name in _SCALABLE if name in scaled)


def _post_ops(given: Any) -> tuple[Eltwise | Binary, ...]:
    post_ops = checks.sequence("post_ops", given, "Eltwise and Binary", MAX_POST_OPS)
    for post_op in post_ops:
        if not isinstance(post_op, Eltwise | Binary):
            raise InvalidArguments(f"post_ops: expected Eltwise or Binary, got {post_op!r}")
    return post_ops


@attrs.frozen(cache_hash=True)
class Attr:
    """Run-time scales, post-ops and the owner of the scratchpad.

    The order is: the op, times the src scale, the post-ops, divided by the dst scale, convert.
    """

    runtime_scales: tuple[str, ...] = attrs.field(default=(), converter=_scaled_tensors)
    post_ops: tuple[Eltwise | Binary, ...] = attrs.field(default=(), converter=_post_ops)
    scratchpad: str = attrs.field(default="library", converter=_scratchpad_owner)


DEFAULT_ATTR = Attr()
