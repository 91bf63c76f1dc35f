"""Attributes: what a primitive does beyond its op descriptor."""

import math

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

# oneDNN has these under a second name, which only its backward pass tells apart.
_TWINS = {
    f"{name}_use_dst_for_bwd": name
    for name in ("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2")
}
_MAX_POST_OPS = 32
_set = object.__setattr__


@attrs.frozen
class Eltwise:
    """A post-op that maps each value. What `alpha` and `beta` mean depends on the algorithm."""

    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0

    def __attrs_post_init__(self) -> None:
        name = _TWINS.get(str(self.algorithm).lower(), self.algorithm)
        _set(self, "algorithm", checks.choice("algorithm", name, ELTWISE_ALGORITHMS))
        for field in ("alpha", "beta"):
            _set(self, field, checks.real(field, getattr(self, field)))
            if math.isnan(getattr(self, field)):
                raise InvalidArguments(f"{field}: expected a number, got nan")
        if self.algorithm.startswith("clip") and self.alpha > self.beta:
            raise InvalidArguments(
                f"alpha: clip expects alpha <= beta, got {self.alpha} and {self.beta}"
            )
        if self.algorithm == "soft_relu" and self.alpha == 0:
            raise InvalidArguments("alpha: soft_relu divides by alpha, got 0")


@attrs.frozen
class Binary:
    """A post-op that combines each value (on the left) with a tensor that broadcasts to dst."""

    algorithm: str
    md: MemoryDesc

    def __attrs_post_init__(self) -> None:
        _set(self, "algorithm", checks.choice("algorithm", self.algorithm, BINARY_ALGORITHMS))
        tensor("md", self.md)


@attrs.frozen(cache_hash=True)
class Attr:
    """Run-time scales, post-ops and the owner of the scratchpad.

    The order is: the op, times the src scale, the post-ops, divided by the dst scale, convert.
    """

    runtime_scales: tuple[str, ...] = ()
    post_ops: tuple[Eltwise | Binary, ...] = ()
    scratchpad: str = "library"

    def __attrs_post_init__(self) -> None:
        given = self.runtime_scales
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, set | frozenset):
            names = checks.sequence("runtime_scales", names, "tensor names")
        scaled = {checks.choice("runtime_scales", name, ("src", "dst")) for name in names}
        _set(self, "runtime_scales", tuple(name for name in ("src", "dst") if name in scaled))
        _set(self, "post_ops", checks.sequence("post_ops", self.post_ops, "Eltwise and Binary"))
        for post_op in self.post_ops:
            if not isinstance(post_op, Eltwise | Binary):
                raise InvalidArguments(f"post_ops: expected Eltwise or Binary, got {post_op!r}")
        if len(self.post_ops) > _MAX_POST_OPS:
            raise InvalidArguments(
                f"post_ops: expected at most {_MAX_POST_OPS}, got {len(self.post_ops)}"
            )
        _set(self, "scratchpad", checks.choice("scratchpad", self.scratchpad, ("library", "user")))


DEFAULT_ATTR = Attr()
