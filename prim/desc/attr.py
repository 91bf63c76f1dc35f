"""Attributes: what a primitive does beyond its op descriptor."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims
from prim.desc.layout.tags import MAX_NDIMS
from prim.desc.op_desc import fields_by_name, restore_with_defaults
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
    if isinstance(value, str) and value.lower() == "select":
        raise InvalidArguments("algorithm: select has two operands; use Select(md, condition)")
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
    """A post-op that maps each value. What `alpha` and `beta` mean depends on the algorithm.

    The algorithms and their formulas are oneDNN's. An unknown one, or a value that it cannot take,
    raises InvalidArguments.
    """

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


def _is_tensor(_: Any, field: "attrs.Attribute[MemoryDesc]", md: Any) -> None:
    tensor(field.name, md)


@attrs.frozen
class Binary:
    """A post-op that combines each value (on the left) with a tensor that broadcasts to dst.

    `algorithm` names the operator, and `md` describes the tensor, which has dst's rank.
    """

    algorithm: str = attrs.field(converter=_binary_algorithm)
    md: MemoryDesc = attrs.field(validator=_is_tensor)


@attrs.frozen
class Select:
    """A post-op that keeps each value where `condition` is not 0, and else takes that of `md`.

    Both tensors have dst's rank and broadcast to it. They come in that order in `post_op_src`.
    """

    algorithm: ClassVar[str] = "select"

    md: MemoryDesc = attrs.field(validator=_is_tensor)
    condition: MemoryDesc = attrs.field(validator=_is_tensor)


def _accumulation_scale(value: Any) -> float:
    return checks.finite("scale", value)


@attrs.frozen
class Accumulate:
    """oneDNN's sum post-op, for a reorder: it adds `scale` times what dst held before.

    A scale that is not finite raises InvalidArguments. With 0, dst is not read.
    """

    algorithm: ClassVar[str] = "sum"

    scale: float = attrs.field(default=1.0, converter=_accumulation_scale)


PostOp = Eltwise | Binary | Select | Accumulate


def operands_of(post_op: PostOp) -> tuple[MemoryDesc, ...]:
    """Its part of `post_op_src`."""
    if isinstance(post_op, Select):
        return post_op.md, post_op.condition
    return (post_op.md,) if isinstance(post_op, Binary) else ()


def _tensor_names(field: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, str):
        names = [names]
    elif not isinstance(names, set | frozenset):
        names = checks.sequence(field, names, "tensor names")
    chosen = {checks.choice(field, name, _SCALABLE) for name in names}
    return tuple(name for name in _SCALABLE if name in chosen)


def _scaled_tensors(names: Any) -> tuple[str, ...]:
    return _tensor_names("runtime_scales", names)


def _shifted_tensors(names: Any) -> tuple[str, ...]:
    return _tensor_names("runtime_zero_points", names)


def _post_ops(given: Any) -> tuple[PostOp, ...]:
    post_ops = checks.sequence("post_ops", given, "post-ops", MAX_POST_OPS)
    for post_op in post_ops:
        if not isinstance(post_op, PostOp):
            raise InvalidArguments(
                f"post_ops: expected Eltwise, Binary, Select or Accumulate, got {post_op!r}"
            )
    return post_ops


def _variations(given: Any) -> tuple[tuple[str, Dims], ...]:
    """As sorted pairs, which can be hashed."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    found = {}
    for pair in checks.sequence("vary_along", pairs, "pairs"):
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InvalidArguments(f"vary_along: expected a dict of names and axes, got {given!r}")
        name, axes = pair
        found[name] = checks.integers(
            "vary_along", axes if np.iterable(axes) else [axes], MAX_NDIMS
        )
    return tuple(sorted((name, axes) for name, axes in found.items() if axes))


def _saturates(value: Any) -> bool:
    return checks.flag("saturate", value)


class RuntimeValue(NamedTuple):
    """A scale or a zero point."""

    name: str
    md: MemoryDesc
    axes: Dims
    """The dimensions of the data that its own stand for, in rising order."""


@attrs.frozen(cache_hash=True)
class Attr:
    """What a primitive does beyond its op. Bad values raise InvalidArguments.

    `runtime_scales` and `runtime_zero_points` name the tensors, "src" and "dst", that have one.
    Each is an execution argument, such as `dst_scale`. It is one number, unless `vary_along` maps
    its name to some axes. `post_ops` apply in order, between the two scales. With `saturate`, an
    fp8 dst takes its largest value in place of an overflow. `scratchpad` says who allocates that:
    "library" or "user".
    """

    runtime_scales: tuple[str, ...] = attrs.field(default=(), converter=_scaled_tensors)
    post_ops: tuple[PostOp, ...] = attrs.field(default=(), converter=_post_ops)
    scratchpad: str = attrs.field(default="library", converter=_scratchpad_owner)
    runtime_zero_points: tuple[str, ...] = attrs.field(
        default=(), kw_only=True, converter=_shifted_tensors
    )
    vary_along: tuple[tuple[str, Dims], ...] = attrs.field(
        default=(), kw_only=True, converter=_variations
    )
    saturate: bool = attrs.field(default=False, kw_only=True, converter=_saturates)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        for name, _ in self.vary_along:
            if name not in _runtime_types(self):
                raise InvalidArguments(
                    f"vary_along: expected one of its scales or zero points, got {name!r}"
                )


def _runtime_types(attr: Attr) -> dict[str, DataType]:
    scales = {f"{name}_scale": DataType.f32 for name in attr.runtime_scales}
    return scales | {f"{name}_zero_point": DataType.s32 for name in attr.runtime_zero_points}


def runtime_values(attr: Attr, dims: Dims) -> list[RuntimeValue]:
    """The scales and then the zero points, for data of these dims."""
    found = []
    for name, data_type in _runtime_types(attr).items():
        given = dict(attr.vary_along).get(name, ())
        axes = tuple(sorted({checks.axis(axis, len(dims), "vary_along") for axis in given}))
        found.append(RuntimeValue(name, MemoryDesc([dims[axis] for axis in axes], data_type), axes))
    return found


DEFAULT_ATTR = Attr()
