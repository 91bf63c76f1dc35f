"""The post-ops that fuse into a kernel's last pass."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step
from prim.codegen.vector import maths
from prim.codegen.vector.convert import round_even
from prim.codegen.vector.erfc import erfc_nonnegative
from prim.codegen.vector.value import (
    Value,
    ValueLike,
    maximum,
    maximum_or_nan,
    minimum,
    minimum_or_nan,
    muladd,
    sqrt,
    where,
)
from prim.desc.data_type import DataType


class PostStep(NamedTuple):
    name: str
    """An algorithm, "src_scale" or "dst_scale"."""
    exponent: float | None = None
    """That of a power which is cheap enough to compile for."""


def _clip(x: Value, low: ValueLike, high: ValueLike) -> Value:
    return minimum(high, maximum(low, x))


def _logistic(x: Value) -> Value:
    return 1.0 / (1.0 + maths.exp(-x))


def _softplus(x: Value) -> Value:
    return maximum(0.0, x) + maths.log1p_nonnegative(maths.exp_nonpositive(-abs(x)))


def _mish(x: Value) -> Value:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2)."""
    e = maths.exp(minimum(30.0, x))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def _gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * _logistic(x * muladd(x * x, slope * 0.044715, slope))


def _gelu_erf(x: Value) -> Value:
    tail = erfc_nonnegative(abs(x) * math.sqrt(0.5)) * 0.5
    return x * where(x < 0.0, tail, 1.0 - tail)


def _test(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(compare(x, y), x.like(1.0), 0.0)


_ELTWISE: dict[str, Callable[[Value, Value, ValueLike], Value]] = {
    "relu": lambda x, a, b: where(x > 0.0, x, x * a),
    "elu": lambda x, a, b: where(x > 0.0, x, maths.expm1_nonpositive(x) * a),
    "linear": muladd,
    "clip": _clip,
    "clip_v2": _clip,
    "logistic": lambda x, a, b: _logistic(x),
    "swish": lambda x, a, b: x * _logistic(x * a),
    "hardsigmoid": lambda x, a, b: _clip(muladd(x, a, b), 0.0, 1.0),
    "hardswish": lambda x, a, b: x * _clip(muladd(x, a, b), 0.0, 1.0),
    "round": lambda x, a, b: round_even(x),
    "abs": lambda x, a, b: abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: sqrt(x),
    "exp": lambda x, a, b: maths.exp(x),
    "log": lambda x, a, b: maths.log(x),
    "tanh": lambda x, a, b: maths.tanh(x),
    "pow": lambda x, a, b: maths.power(x, b) * a,
    "soft_relu": lambda x, a, b: _softplus(x * a) / a,
    "mish": lambda x, a, b: _mish(x),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
    "gelu_erf": lambda x, a, b: _gelu_erf(x),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": minimum_or_nan,
    "max": maximum_or_nan,
    **{name: _test(getattr(operator, name)) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}


def chain(rows: Rows, steps: tuple[PostStep, ...]) -> Callable[[Step, Value], Value]:
    frame = rows.frame
    scales = {
        step.name: frame.array(frame.integer(step.name), DataType.f32, rows.vector)[0]
        for step in steps
        if step.name.endswith("_scale")
    }

    def is_nonzero(at: Step, name: str) -> Value:
        """A tiny f64 would be 0 in the arithmetic type."""
        is_f64 = rows.tensors[name].data_type is DataType.f64
        return (at.read(name) if is_f64 else at.load(name)) != 0.0

    def apply(at: Step, x: Value) -> Value:
        for number, (name, exponent) in enumerate(steps):
            if name in scales:
                x = x * scales[name] if name == "src_scale" else x / scales[name]
            elif name == "select":
                x = where(is_nonzero(at, f"condition{number}"), x, at.load(f"operand{number}"))
            elif name in _BINARY:
                x = _BINARY[name](x, at.load(f"operand{number}"))
            else:
                beta = frame.real(f"beta{number}") if exponent is None else exponent
                x = _ELTWISE[name](x, frame.real(f"alpha{number}"), beta)
        return x

    return apply
