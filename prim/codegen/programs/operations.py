"""The table of a program's operations: how each is evaluated, emitted and differentiated."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.programs import vector_functions
from prim.codegen.vector import maths
from prim.codegen.vector.convert import narrow, round_even, widen
from prim.codegen.vector.emitter import I1
from prim.codegen.vector.value import (
    Value,
    is_nan,
    maximum_or_nan,
    minimum_or_nan,
    muladd,
    sqrt,
    where,
)
from prim.desc.data_type import DataType
from prim.desc.ops.rowwise.program import CASTS
from prim.desc.ops.rowwise.tracing import Symbol
from prim.desc.rounding import cast

Rule = Callable[..., Any]
"""NumPy code for an argument's gradient, from the result's gradient g, the result y, and the
arguments. At ties and kinks it is PyTorch's."""


class Operation(NamedTuple):
    evaluate: Callable[..., Any]
    """On NumPy's values, or on traced ones."""
    emit: Callable[..., Value]
    """On vectors. A reduction emits its term, and the kernel combines those."""
    gradients: tuple[Rule | None, ...] = ()
    """A rule for each argument. An argument without one gets no gradient."""
    cost: int = 1
    """Roughly the cycles that it takes for one vector."""
    conditions: int = 0
    """How many of the first arguments are booleans. The others are numbers."""

    def emit_on(self, arguments: Sequence[Any], one: Value) -> Value:
        """`emit`, after converting booleans to numbers or back. `one` is 1 in the numbers' type."""
        conditions = map(_as_condition, arguments[: self.conditions])
        numbers = [as_number(each, one) for each in arguments[self.conditions :]]
        return self.emit(*conditions, *numbers)


def as_number(value: Any, one: Value) -> Any:
    is_bool = isinstance(value, Value) and value.element == I1
    return where(value, one, 0.0) if is_bool else value


def _as_condition(value: Value) -> Value:
    return value if value.element == I1 else value != 0.0


def _same(x: Any, *_: Any) -> Any:
    return x


def _traceable(op: str, on_arrays: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a function that NumPy lacks."""
    return lambda x: x.graph.apply(op, x) if isinstance(x, Symbol) else on_arrays(x)


def _cast(op: str, to: DataType) -> Operation:
    """The gradient passes through unrounded. That of a cast to f64 is computed in f64 too."""
    evaluate = _traceable(op, lambda x: cast(np.asarray(x), to).astype(np.float64))
    return Operation(
        evaluate,
        lambda x: widen(narrow(x, to), to, x.element),
        ((lambda g, y, x: evaluate(g)) if to is DataType.f64 else _same,),
        cost={1: 12, 2: 3, 4: 2, 8: 0}[to.itemsize],
    )


def _xlogy(x: Any, y: Any) -> Any:
    return x * np.where((x == 0) & ((y <= 0) | (y == math.inf)), 0.0, np.log(y))


def _base_gradient(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    return np.where(exponent == 0, 0.0, g * (exponent * base ** (exponent - 1)))


def _exponent_gradient(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    return g * np.where((base == 0) & (exponent >= 0), 0.0, y * np.log(base))


def _winner_gradient(loses: Any, ties: Any, g: Any) -> Any:
    return np.where(loses, 0.0, np.where(ties, 0.5 * g, g))


def _extremum_gradient(g: Any, y: Any, x: Any) -> Any:
    """The elements that tie for the maximum or minimum share its gradient equally."""
    return (x == y) * (g / (x == y).sum())


_erfc = np.vectorize(math.erfc, [float])


def _gelu_tanh(x: Any) -> Any:
    logit = vector_functions.GELU_SLOPE * (x + vector_functions.GELU_CUBIC * x**3)
    return x * (1 / (1 + np.exp(-logit)))


OPERATIONS: dict[str, Operation] = {
    "add": Operation(np.add, operator.add, (_same, _same)),
    "subtract": Operation(np.subtract, operator.sub, (_same, lambda g, y, a, b: -g)),
    "multiply": Operation(
        np.multiply, operator.mul, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
    ),
    "divide": Operation(
        np.divide,
        operator.truediv,
        (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
        cost=4,
    ),
    "power": Operation(
        operator.pow, vector_functions.power, (_base_gradient, _exponent_gradient), cost=8
    ),
    "array_power": Operation(
        np.power, vector_functions.array_power, (_base_gradient, _exponent_gradient), cost=8
    ),
    "negative": Operation(np.negative, operator.neg, (lambda g, y, x: -g,)),
    "positive": Operation(_same, _same, (_same,)),
    "absolute": Operation(np.abs, abs, (lambda g, y, x: g * (1.0 * (x > 0) - (x < 0)),)),
    "square": Operation(np.square, lambda x: x * x, (lambda g, y, x: 2.0 * g * x,)),
    "sqrt": Operation(np.sqrt, sqrt, (lambda g, y, x: 0.5 * g / y,), cost=5),
    # The root in a norm or a standard deviation, whose gradient at 0 is 0.
    "norm_root": Operation(
        np.sqrt, sqrt, (lambda g, y, x: np.where(y == 0, 0.0, 0.5 * g / y),), cost=5
    ),
    "exp": Operation(np.exp, maths.exp, (lambda g, y, x: g * y,), cost=8),
    "exp2": Operation(
        np.exp2, vector_functions.exp2, (lambda g, y, x: g * y * maths.LN2,), cost=14
    ),
    "expm1": Operation(np.expm1, maths.expm1, (lambda g, y, x: g * (y + 1.0),), cost=14),
    "log": Operation(np.log, maths.log, (lambda g, y, x: g / x,), cost=16),
    "log2": Operation(
        np.log2, vector_functions.log2, (lambda g, y, x: g / (x * maths.LN2),), cost=30
    ),
    "log1p": Operation(np.log1p, maths.log1p, (lambda g, y, x: g / (x + 1.0),), cost=20),
    "xlogy": Operation(
        _xlogy,
        vector_functions.xlogy,
        (
            lambda g, y, a, b: g * np.where((a == 0) & (b <= 0), 0.0, np.log(b)),
            lambda g, y, a, b: g * a / b,
        ),
        cost=18,
    ),
    "tanh": Operation(np.tanh, maths.tanh, (lambda g, y, x: g * (1.0 - y * y),), cost=18),
    "erf": Operation(
        _traceable("erf", np.vectorize(math.erf, [float])),
        vector_functions.erf,
        (lambda g, y, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)),),
        cost=24,
    ),
    "expit": Operation(
        _traceable("expit", lambda x: np.exp(-np.logaddexp(0.0, -x))),
        vector_functions.expit,
        (lambda g, y, x: g * (y * (1.0 - y)),),
        cost=12,
    ),
    "maximum": Operation(
        np.maximum,
        maximum_or_nan,
        (
            lambda g, y, a, b: _winner_gradient(a < b, a == b, g),
            lambda g, y, a, b: _winner_gradient(b < a, a == b, g),
        ),
    ),
    "minimum": Operation(
        np.minimum,
        minimum_or_nan,
        (
            lambda g, y, a, b: _winner_gradient(a > b, a == b, g),
            lambda g, y, a, b: _winner_gradient(b > a, a == b, g),
        ),
    ),
    # Unlike in a maximum, a value that ties with its bound gets the whole gradient.
    "clip_below": Operation(
        np.maximum,
        maximum_or_nan,
        (
            lambda g, y, x, low: np.where(x >= low, g, 0.0),
            lambda g, y, x, low: np.where(x < low, g, 0.0),
        ),
    ),
    "clip_above": Operation(
        np.minimum,
        minimum_or_nan,
        (
            lambda g, y, x, high: np.where(x <= high, g, 0.0),
            lambda g, y, x, high: np.where(x > high, g, 0.0),
        ),
    ),
    # With two bounds, neither gets the gradient of a value below both where they are equal.
    "clip": Operation(
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        lambda x, low, high: minimum_or_nan(maximum_or_nan(x, low), high),
        (
            lambda g, y, x, low, high: np.where((x >= low) & (x <= high), g, 0.0),
            lambda g, y, x, low, high: np.where((x < low) & (low < high), g, 0.0),
            lambda g, y, x, low, high: np.where((x > high) | (high < low), g, 0.0),
        ),
        cost=2,
    ),
    "where": Operation(
        np.where,
        where,
        (
            None,
            lambda g, y, test, a, b: np.where(test, g, 0.0),
            lambda g, y, test, a, b: np.where(test, 0.0, g),
        ),
        conditions=1,
    ),
    "rint": Operation(np.rint, round_even),
    **{op: _cast(op, to) for op, to in CASTS.items()},
    "detach": Operation(_same, _same, cost=0),
    # One value in each element of a row. `evaluation` gives it the row's shape.
    "spread": Operation(_same, _same, (_same,), cost=0),
    "less": Operation(np.less, operator.lt),
    "less_equal": Operation(np.less_equal, operator.le),
    "greater": Operation(np.greater, operator.gt),
    "greater_equal": Operation(np.greater_equal, operator.ge),
    "equal": Operation(np.equal, operator.eq),
    "not_equal": Operation(np.not_equal, operator.ne),
    "isfinite": Operation(np.isfinite, lambda x: abs(x) < math.inf),
    "isnan": Operation(np.isnan, is_nan),
    "bitwise_and": Operation(np.logical_and, operator.and_, conditions=2),
    "bitwise_or": Operation(np.logical_or, operator.or_, conditions=2),
    "invert": Operation(np.logical_not, operator.invert, conditions=1),
    "sum": Operation(np.sum, _same, (_same,)),
    "mean": Operation(np.mean, _same, (lambda g, y, x: g / np.ones_like(x).sum(),)),
    "max": Operation(np.max, _same, (_extremum_gradient,)),
    "min": Operation(np.min, _same, (_extremum_gradient,)),
    # Only post-ops use the rest, so they need no gradients.
    "muladd": Operation(lambda x, y, z: y * x + z, muladd),
    "clamp": Operation(np.clip, vector_functions.clamp),
    "expm1_nonpositive": Operation(np.expm1, maths.expm1_nonpositive),
    "softplus": Operation(lambda x: np.logaddexp(0, x), vector_functions.softplus),
    "mish": Operation(lambda x: x * np.tanh(np.logaddexp(0, x)), vector_functions.mish),
    "gelu_erf": Operation(lambda x: x / 2 * _erfc(-x / math.sqrt(2)), vector_functions.gelu_erf),
    "gelu_tanh": Operation(_gelu_tanh, vector_functions.gelu_tanh),
}
