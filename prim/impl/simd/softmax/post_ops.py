"""The post-ops that fuse into a kernel's last pass."""

import operator
from collections.abc import Callable

from prim.desc.data_type import DataType
from prim.impl.rows.base import Rows, Step
from prim.impl.vector import maths
from prim.impl.vector.value import (
    Operand,
    Value,
    maximum,
    maximum_or_nan,
    minimum,
    minimum_or_nan,
    muladd,
    sqrt,
    where,
)


def _clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(high, maximum(low, x))


def _logistic(x: Value) -> Value:
    return 1.0 / (1.0 + maths.exp(-x))


def _test(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(compare(x, y), x.like(1.0), 0.0)


_ELTWISE: dict[str, Callable[[Value, Value, Value], Value]] = {
    "relu": lambda x, a, b: where(x > 0.0, x, x * a),
    "elu": lambda x, a, b: where(x > 0.0, x, maths.expm1_nonpositive(x) * a),
    "linear": muladd,
    "clip": _clip,
    "clip_v2": _clip,
    "logistic": lambda x, a, b: _logistic(x),
    "swish": lambda x, a, b: x * _logistic(x * a),
    "hardsigmoid": lambda x, a, b: _clip(muladd(x, a, b), 0.0, 1.0),
    "hardswish": lambda x, a, b: x * _clip(muladd(x, a, b), 0.0, 1.0),
    "round": lambda x, a, b: maths.round_even(x),
    "abs": lambda x, a, b: abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: sqrt(x),
    "exp": lambda x, a, b: maths.exp(x),
    "log": lambda x, a, b: maths.log(x),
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


def chain(rows: Rows, steps: tuple[str, ...]) -> Callable[[Step, Value], Value]:
    """Apply `steps`: algorithm names, "src_scale" and "dst_scale"."""
    frame = rows.frame
    scales = {
        name: frame.array(frame.integer(name), DataType.f32, rows.vector)[0]
        for name in steps
        if name.endswith("_scale")
    }

    def apply(at: Step, x: Value) -> Value:
        for number, name in enumerate(steps):
            if name in scales:
                x = x * scales[name] if name == "src_scale" else x / scales[name]
            elif name in _BINARY:
                x = _BINARY[name](x, at.load(f"operand{number}"))
            else:
                x = _ELTWISE[name](x, frame.real(f"alpha{number}"), frame.real(f"beta{number}"))
        return x

    return apply
